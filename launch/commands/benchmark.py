"""daliclip benchmark: the short form of `python -m benchmarks`."""

from benchmarks.harness.bench import Result
from benchmarks.harness.report import as_json, as_table, describe_machine
from benchmarks.suite import chosen_measures, run_measures
from dali_pipe.storage.transfer import output_file
from launch.parsing.settings import BenchmarkSettings
from trainer.runtime.outcome import DONE, NEEDS_ATTENTION
from trainer.runtime.rank_devices import choose_device

_SHORT = {"cuda": ["step", "end-to-end", "loaders", "loss", "feed", "start-up"], "cpu": ["step", "feed", "start-up"]}
_MINUTES = 7.5


def run_benchmark(settings: BenchmarkSettings) -> int:
    device = choose_device(settings.device, 0, 1).type
    names, machine = chosen_measures(settings.measures, _SHORT[device]), describe_machine(device)

    def write(results: list[Result], not_measured: dict[str, str]) -> None:
        found = machine, results, not_measured
        with output_file(settings.output) as file:
            file.write(f"{as_table(*found)}\n```json\n{as_json(*found)}\n```\n".encode())

    write([], {})  # so that a wrong --output shows at once
    minutes = settings.minutes or (None if settings.measures else _MINUTES)
    # On a CPU, compiling open_clip takes minutes and makes it no faster.
    all_ran = run_measures(names, minutes, write, device=device, rounds=3, compile=device == "cuda", data=settings.data)
    print(f"wrote {settings.output}")
    return DONE if all_ran else NEEDS_ATTENTION
