"""Selecting by a condition, and reading a selection."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness.bench import Bench, Result, alternate, resident_mb, seconds
from benchmarks.harness.photos import photo
from benchmarks.harness.sides import in_fresh_process
from benchmarks.harness.web_shards import link_indexes
from dali_pipe import Dataset, Loader
from dali_pipe.feed.feed import Feed
from dali_pipe.feed.process import tune_process
from dali_pipe.selection.subsets import Selection, select
from trainer.models.open_clip.files import clip_tokenizer


def _select(source: str, cache: Path) -> tuple[float, float, int]:
    tokenizer, timings = clip_tokenizer(), []
    selection = Selection(where="similarity > 0.3 AND least(width, height) >= 200 AND language = 'en'")
    elapsed = seconds(lambda: timings.append(select(Dataset(source, tokenizer, index_dir=cache), selection, tokenizer)))
    return elapsed, resident_mb(), len(timings[0])


def measure_where(bench: Bench) -> Iterator[Result]:
    """One table of 100,000 rows under 100 names, whose indexes are links to one real index."""
    folder, chance = Path(tempfile.mkdtemp(dir=bench.scratch)), np.random.default_rng(0)
    (folder / "0.jpg").write_bytes(photo(0, 32))
    rows = (
        f"{n}.jpg,photo {n % 999},{chance.uniform(0.2, 0.4)},{chance.integers(64, 999)},{chance.integers(64, 999)},"
        f"{'en' if n % 5 else 'de'}\n"
        for n in range(100_000)
    )
    (folder / "000.csv").write_text("image,caption,similarity,width,height,language\n" + "".join(rows))
    for number in range(1, 100):
        (folder / f"{number:03d}.csv").symlink_to(folder / "000.csv")
    link_indexes(f"{folder}/*.csv", folder / "cache")
    elapsed, memory, kept = in_fresh_process(_select, f"{folder}/*.csv", folder / "cache")
    yield Result(
        "--where over ten million rows", "s", elapsed, details={"process_peak_mb": round(memory), "kept": kept}
    )


def _feed_rates(datasets: dict[str, Dataset], rounds: int) -> dict[str, list[float]]:
    tune_process()
    feeds = {name: Feed(Loader(dataset, 256, device="cpu").plan).batches(0) for name, dataset in datasets.items()}

    def rate(name: str) -> float:
        return 256 * 200 / seconds(lambda: sum(1 for _ in itertools.islice(feeds[name], 200)))

    return alternate({name: lambda name=name: rate(name) for name in feeds}, rounds)  # type: ignore[misc]


def measure_selected_feed(bench: Bench) -> Iterator[Result]:
    shards, tokenizer = bench.data or bench.shards(256), clip_tokenizer()
    whole = Dataset([shards] * 24, tokenizer, index_dir=bench.scratch)  # large enough for full-length runs either way
    chosen = select(whole, Selection(max_samples=len(whole) * 3 // 10), tokenizer)
    rates = in_fresh_process(_feed_rates, {"chosen": chosen, "whole": whole}, 2 * bench.rounds + 1)
    ratio = statistics.median(rate / other for rate, other in zip(*rates.values(), strict=True))
    yield Result(
        "feed on a 30% selection, against all", "samples/s", *map(statistics.median, rates.values()), paired_ratio=ratio
    )  # type: ignore[misc]
