"""A trace of a few steps, for Perfetto or chrome://tracing."""

import logging

from torch import profiler

from trainer.engine.run import Callback, Run

log = logging.getLogger("daliclip")
_SKIPPED, _TRACED = 5, 3


class Profile(Callback):
    _profiler: profiler.profile | None = None
    _has_traced = False

    def on_start(self, run: Run) -> None:
        def write(finished: profiler.profile) -> None:
            if finished.step_num <= skipped + 1:
                return  # it would hold no step
            self._has_traced, folder, name = True, run.store.profile, f"rank-{run.ranks.rank}"
            costliest = "self_device_time_total" if run.ranks.device.type == "cuda" else "self_cpu_time_total"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                finished.export_chrome_trace(str(folder / f"{name}.json.gz"))
                (folder / f"{name}.txt").write_text(finished.key_averages().table(costliest, row_limit=40))
                log.info(f"wrote a trace to {folder}")
            except OSError as error:
                log.warning(f"{folder}: the trace could not be written: {error.strerror}")

        skipped = max(0, min(_SKIPPED, run.steps - run.step - _TRACED - 1))
        plan = profiler.schedule(wait=skipped, warmup=1, active=_TRACED, repeat=1)
        self._profiler = profiler.profile(schedule=plan, on_trace_ready=write)
        self._profiler.start()

    def on_step(self, run: Run) -> None:
        if self._profiler:
            self._profiler.step()

    def close(self) -> None:
        if self._profiler:
            self._profiler.stop()
            if not self._has_traced:
                log.warning("--profile: the run ended before the steps that are traced, so there is no trace")
