"""`daliclip submit` against a real Kubernetes API server on loopback. It has no nodes, so no pod starts."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

from tests.drills.jobs import kill_tree, wait_until

_ETCD, _PEERS, _PORT = "http://127.0.0.1:23790", "http://127.0.0.1:23800", 26443
_SERVERS = (
    f"etcd --data-dir etcd --listen-client-urls {_ETCD} --advertise-client-urls {_ETCD} --listen-peer-urls {_PEERS}",
    f"kube-apiserver --etcd-servers {_ETCD} --bind-address 127.0.0.1 --secure-port {_PORT} --cert-dir . "
    "--token-auth-file tokens.csv --service-account-key-file key.pem --service-account-signing-key-file key.pem "
    "--service-account-issuer drill --service-cluster-ip-range 10.0.0.0/24 --endpoint-reconciler-type none",
)
_TEMPLATE = "$(HOME): 'a' {} 1e-3"


def api_server(folder: Path) -> dict[str, Any]:
    token, environment = uuid.uuid4().hex, dict(os.environ, KUBECONFIG=str(folder / "config"), HOME=str(folder))

    def call(*command: str, check: bool = True) -> str:
        errors = None if check else subprocess.DEVNULL
        done = subprocess.run(command, env=environment, check=check, stdout=subprocess.PIPE, stderr=errors, text=True)
        return done.stdout

    (folder / "tokens.csv").write_text(f"{token},drill,1,system:masters\n")
    call("openssl", "genrsa", "-out", str(folder / "key.pem"))
    for change in (
        f"set-cluster drill --server https://127.0.0.1:{_PORT} --insecure-skip-tls-verify",
        f"set-credentials drill --token {token}",
        "set-context drill --cluster drill --user drill",
        "use-context drill",
    ):
        call("kubectl", "config", *change.split())
    with contextlib.ExitStack() as stack, open(folder / "log", "w") as log:
        for command in _SERVERS:
            server = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.callback(kill_tree, server)
        wait_until(
            lambda: call("kubectl", "get", "namespace", "default", check=False), server, (folder / "log").read_text
        )
        submit = "submit --scheduler kubernetes --image daliclip --nodes 4 --secret s3 --volume data:/data --".split()
        job = "--model ViT-B-32 --train-data /data/shards --output s3://runs/B_32 --lr 1e-3 --metrics-port 9100".split()
        applied = call(sys.executable, "-m", "launch", *submit, *job, "--caption-template", _TEMPLATE)
        (stored,) = json.loads(call("kubectl", "get", "jobs", "-o", "json"))["items"]
        return {
            "version": json.loads(call("kubectl", "version", "-o", "json"))["serverVersion"]["gitVersion"],
            "applied": applied.splitlines(),
            "text_kept": _TEMPLATE.replace("$", "$$") in stored["spec"]["template"]["spec"]["containers"][0]["args"],
        }
