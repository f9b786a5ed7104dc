import sys


def torchrun(ranks):
    """The start of a command that runs a script or module on this many local ranks."""
    local = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *local]
