"""daliclip benchmark."""

from pathlib import Path

from benchmarks.harness.bench import Result
from benchmarks.harness.report import as_json, as_table, describe_machine, write_report
from benchmarks.suite import MEASURES, chosen_measures, run_measures
from dali_pipe.storage.transfer import output_file
from launch.parsing.settings import BenchmarkSettings
from trainer.runtime.outcome import DONE, NEEDS_ATTENTION
from trainer.runtime.rank_devices import choose_device

_SHORT = {"cuda": ["step", "end-to-end", "loaders", "loss", "feed", "start-up"], "cpu": ["step", "feed", "start-up"]}
_MINUTES = 7.5


def run_benchmark(settings: BenchmarkSettings) -> int:
    device = choose_device(settings.device, 0, 1).type
    is_folder, machine = not Path(settings.output).suffix, describe_machine(device)
    usual = [name for name, measure in MEASURES.items() if measure.in_suite] if is_folder else _SHORT[device]

    def write(results: list[Result], not_measured: dict[str, str]) -> None:
        content = machine, results, not_measured
        if is_folder:
            return write_report(Path(settings.output), *content)
        with output_file(settings.output) as file:
            file.write(f"{as_table(*content)}\n```json\n{as_json(*content)}\n```\n".encode())

    names = chosen_measures(settings.measures, usual)
    write([], {})  # so that a wrong --output shows at once
    minutes = settings.minutes or (None if settings.measures or (is_folder and device == "cpu") else _MINUTES)
    # On a CPU, compiling open_clip takes minutes and makes it no faster.
    compiles = device == "cuda" if settings.compile is None else settings.compile
    options = {name: getattr(settings, name) for name in ("rounds", "data", "captions")}
    all_ran = run_measures(names, minutes, write, device=device, compile=compiles, **options)
    print(f"wrote {settings.output}")
    return DONE if all_ran else NEEDS_ATTENTION
