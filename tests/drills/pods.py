"""Two pods and a bucket, on one machine: python -m tests.drills.pods [kills] [outage] [rivals] [api_server]

A pod is a network namespace with an empty home, which runs the command and environment of `daliclip submit`'s own
manifest. Needs root, iproute2 and SeaweedFS; `api_server` needs kube-apiserver, etcd and kubectl.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
import yaml

from benchmarks.harness.s3_server import SECRET, Server, serving
from benchmarks.speed.s3_reads import Proxy
from tests.drills.api_server import api_server
from tests.drills.jobs import Job, kill_tree, run_drills, wait_until
from trainer.store.bucket import whole_steps

_NETWORK = "198.51.100"  # reserved for examples
_SUBMIT = "submit --scheduler kubernetes --image daliclip --nodes 2 --gpus-per-node 0 --secret s3 --dry-run --".split()
Pods = list[subprocess.Popen]


@contextlib.contextmanager
def _hosts(count: int) -> Iterator[list[str]]:
    """Namespaces on a bridge, which has the address .1 and leads nowhere else."""
    bridge = f"pods{os.getpid()}"
    names = [f"{bridge}-{number}" for number in range(count)]
    commands = [f"link add {bridge} type bridge", f"address add {_NETWORK}.1/24 dev {bridge}", f"link set {bridge} up"]
    for number, name in enumerate(names):
        commands += [
            f"netns add {name}",
            f"link add {name} master {bridge} up type veth peer name eth0 netns {name}",
            f"-n {name} address add {_NETWORK}.{10 + number}/24 dev eth0",
            f"-n {name} link set eth0 up",
            f"-n {name} link set lo up",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for command in (*(f"netns delete {name}" for name in names), f"link delete {bridge}"):
            subprocess.run(["ip", *command.split()])


class Cluster:
    def __init__(self, job: Job, hosts: list[str], server: Server, proxy: Proxy) -> None:
        self.job, self.server, self.proxy, self._hosts = job, server, proxy, hosts
        self.started: Pods = []
        os.environ.update(server.environment)
        self._s3 = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
        self._s3.mkdir("drill")
        job.finish("calm", "--nproc", "2")
        self._s3.put(f"{job.folder}/data/", "drill/data/", recursive=True)
        places = {str(job.folder / name): f"s3://drill/{name}" for name in ("run", "data", "index")}
        command = [sys.executable, "-m", "launch", *_SUBMIT, *(places.get(word, word) for word in job.arguments("run"))]
        self._manifest = list(yaml.safe_load_all(subprocess.check_output(command)))[1]

    def start(self, first_host: int = 0, only: int | None = None) -> Pods:
        """A job's pods, or one of them, each on a new disk."""
        pod, name = self._manifest["spec"]["template"]["spec"], self._manifest["metadata"]["name"]
        container, pods = pod["containers"][0], []
        words = [*container["command"], *(word.replace("$$", "$") for word in container["args"])]
        for index in range(self._manifest["spec"]["completions"]) if only is None else [only]:
            disk = self.job.folder / f"disk-{len(self.started)}"
            disk.mkdir()
            (disk / "hosts").write_text(
                f"127.0.0.1 localhost\n{_NETWORK}.{10 + first_host} {name}-0.{pod['subdomain']}\n"
            )
            variables = {own["name"]: str(index) for own in container["env"] if "completion-index" in str(own)}
            variables |= self.server.environment | {"AWS_ENDPOINT_URL": self.proxy.url}  # the secret
            variables |= {
                "HOME": str(disk),
                "TMPDIR": str(disk),
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            }
            inside = ["ip", "netns", "exec", self._hosts[first_host + index], "sh", "-c"]
            inside += ['mount --bind hosts /etc/hosts && exec "$@"', "sh", *words]
            with open(self.job.folder / "run.log", "ab") as log:
                pods.append(subprocess.Popen(inside, cwd=disk, env=variables, stdout=log, stderr=log))
            self.started.append(pods[-1])
        return pods

    def log(self) -> str:
        return self.job.log("run")

    def stored_step(self) -> int:
        return max(whole_steps([name.removeprefix("drill/run/") for name in self._s3.find("drill/run")]), default=0)

    def wait_for_upload(self, pods: Pods) -> None:
        before = self.log().count("uploaded ")
        wait_until(lambda: self.log().count("uploaded ") > before, pods[0], self.log)

    def verdict(self, pods: Pods) -> dict[str, Any]:
        statuses = [pod.wait(900) for pod in pods]
        if any(statuses):
            raise RuntimeError(f"the pods exited {statuses}:\n{self.log()}")
        self._s3.get("drill/run/", f"{self.job.folder}/run/", recursive=True)
        files = [file for file in self.job.folder.glob("run*/**/*") if file.is_file()]
        return {
            "same_weights": self.job.same_weights("calm", "run"),
            "each_step_once": self.job.has_each_step_once("run"),
            "secret_leaked": SECRET in self.log() or any(SECRET.encode() in file.read_bytes() for file in files),
        }


@contextlib.contextmanager
def _cluster(folder: Path, steps: int) -> Iterator[Cluster]:
    job = Job(folder, steps, ("--checkpoint-every", "10", "--ema-decay", "0.9"))
    with _hosts(4) as hosts, serving() as server, Proxy(server.endpoint, f"{_NETWORK}.1") as proxy:
        cluster = Cluster(job, hosts, server, proxy)
        try:
            yield cluster
        finally:
            for pod in cluster.started:
                kill_tree(pod)


def kills(folder: Path, count: int = 10) -> dict[str, Any]:
    """Every other kill comes between two files of a checkpoint. The rest take node 0 or 1, in turn, in mid-training."""
    with _cluster(folder, 45 * count) as cluster:
        resumed_from, victims, pods = [], itertools.cycle((1, 0)), cluster.start()
        for number in range(count):
            cluster.wait_for_upload(pods)
            if number % 2:
                kill_tree(pods[victim := next(victims)])
                pods[victim] = cluster.start(only=victim)[0]
            else:
                _kill_during_upload(cluster, pods, ("ema", "model", "optimizer", "state")[number // 2 % 4])
                pods = cluster.start()
            resumed_from.append(cluster.stored_step())
        return cluster.verdict(pods) | {
            "resumed_from": resumed_from,
            "lost_nodes_named": len(re.findall(r"node \d .* was lost", cluster.log())),
        }


def _kill_during_upload(cluster: Cluster, pods: Pods, file: str) -> None:
    reached, killed = threading.Event(), threading.Event()

    def hold(request: str) -> bool:
        if not re.match(rf"PUT .*/checkpoints/step-\d+/{file}", request):
            return False
        reached.set()
        return killed.wait()

    cluster.proxy.fails = hold
    wait_until(reached.is_set, pods[0], cluster.log)
    for pod in pods:
        kill_tree(pod)
    cluster.proxy.fails = lambda request: False
    killed.set()


def outage(folder: Path, seconds: float = 60) -> dict[str, Any]:
    """The server, which holds the data too, is killed in mid-run and started again. Later a pod is evicted."""
    with _cluster(folder, 300) as cluster:
        pods = cluster.start()
        cluster.wait_for_upload(pods)
        cluster.server.stop()
        time.sleep(seconds)
        cluster.server.start()
        pods[1].send_signal(signal.SIGTERM)
        found = {"evicted_exited": pods[1].wait(600), "in_the_bucket": cluster.stored_step()}
        pods[1] = cluster.start(only=1)[0]
        return cluster.verdict(pods) | found | {"reported": "cannot be written" in cluster.log()}


def rivals(folder: Path) -> dict[str, Any]:
    """Two jobs of two pods each start at once on one prefix."""
    with _cluster(folder, 150) as cluster:
        jobs = sorted((cluster.start(0), cluster.start(2)), key=lambda pods: pods[0].wait(600))
        statuses = [[pod.wait(60) for pod in pods] for pods in jobs]
        return {"exit_statuses": statuses, "told": "another job is using" in cluster.log()} | cluster.verdict(jobs[0])


if __name__ == "__main__":
    run_drills({"kills": kills, "outage": outage, "rivals": rivals, "api_server": api_server})
