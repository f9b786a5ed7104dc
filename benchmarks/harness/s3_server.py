"""A real S3 server for tests and drills: SeaweedFS, from conda-forge, which .ci/run installs into .tools."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

WEED = shutil.which("weed", path=f"{Path(__file__).parents[2] / '.tools/bin'}:{os.environ.get('PATH', '')}")
_ALL = ["Admin", "Read", "Write", "List"]
_USERS = {"test": _ALL, "renewed": _ALL, "reader": ["Read", "List"]}  # each has the key and secret below
SECRET = "not-a-real-secret"


def _free_ports(count: int) -> list[int]:
    """Each with a free one 10,000 above it, where SeaweedFS speaks gRPC."""
    ports: list[int] = []
    for port in range(12_000 + os.getpid() % 1000 * 8, 22_000):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 10_000))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


class Server:
    def __init__(self, folder: Path, address: str) -> None:
        self._folder, self._address, self._ports = folder, address, _free_ports(4)
        self.endpoint = f"http://{address}:{self._ports[3]}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        users = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
            for name, actions in _USERS.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": users}))

    def start(self) -> None:
        master, volume, filer, s3 = self._ports
        options = (
            f"server -dir=. -ip={self._address} -ip.bind={self._address} -master.port={master} -master.telemetry=false "
            f"-master.volumeSizeLimitMB=64 -volume.port={volume} -volume.max=400 -filer.port={filer} -s3 -s3.port={s3} "
            "-s3.port.iceberg=0 -s3.config=s3.json"
        )
        with open(self._folder / "log", "ab") as log:
            command = [str(WEED), *options.split()]
            variables = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # seven for each bucket take seconds
            self.process = subprocess.Popen(command, cwd=self._folder, env=variables, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((self._address, s3)):
                return
            time.sleep(0.2)
        raise RuntimeError((self._folder / "log").read_text()[-3000:])

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serving(address: str = "127.0.0.1") -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), address)
        try:
            server.start()
            yield server
        finally:
            server.stop()
