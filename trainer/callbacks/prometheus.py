"""The latest record as Prometheus metrics."""

import math
import time
from typing import Any

from dali_pipe.base.errors import InputError
from trainer.engine.run import Callback, Run
from trainer.runtime.dist_env import read_dist_env
from trainer.runtime.extras import import_extra

_GAUGES = {
    "step": ("step", "Steps taken"),
    "loss": ("loss", "The latest loss"),
    "samples_per_second": ("samples_per_s_total", "Throughput of all ranks"),
    "data_wait_ratio": ("data_wait", "The share of time that the worst rank waits for data"),
    "bad_samples": ("bad_samples", "Samples that were replaced"),
}


class Prometheus(Callback):
    _server: Any = None

    def on_start(self, run: Run) -> None:
        run.ranks.on_first(lambda: self._serve(run))

    def _serve(self, run: Run) -> None:
        client = import_extra("prometheus_client", "prometheus")
        shared = {"namespace": "daliclip", "registry": client.CollectorRegistry()}
        self._gauges = {key: client.Gauge(name, text, **shared) for name, (key, text) in _GAUGES.items()}
        self._ranks = client.Gauge("rank_samples_per_second", "Throughput of each rank", ["rank"], **shared)
        age = client.Gauge("checkpoint_age_seconds", "Since the last checkpoint was safely stored", **shared)
        age.set_function(lambda: time.time() - _saved_at(run))
        self._gauges["step"].set(run.step)
        (host, port), place = run.config.metrics_address, read_dist_env()
        host = host or ("127.0.0.1" if place.local_size == place.size else "0.0.0.0")
        try:
            self._server, _ = client.start_http_server(port, host, registry=shared["registry"])
        except OSError as error:
            raise InputError(f"--metrics-port {run.config.metrics_port}: {error.strerror}") from error

    def on_log(self, run: Run, record: dict[str, Any]) -> None:
        if self._server:
            for key, gauge in self._gauges.items():
                gauge.set(record[key])
            for rank, rate in enumerate(record["samples_per_s_rank"]):
                self._ranks.labels(rank).set(rate)

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()


def _saved_at(run: Run) -> float:
    if run.mirror:
        return run.mirror.saved_at or math.nan
    folders = run.store.checkpoints()
    return folders[max(folders)].stat().st_mtime if folders else math.nan
