"""Selecting, finding duplicates and searching, at scale."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness.bench import Bench, Result, alternate, resident_mb, seconds
from benchmarks.harness.photos import photo
from benchmarks.harness.sides import in_fresh_process
from dali_pipe import Dataset, Loader
from dali_pipe.feed.feed import Feed
from dali_pipe.feed.process import tune_process
from dali_pipe.index.indexing import index_path, make_indexer
from dali_pipe.index.metadata import metadata_path
from dali_pipe.selection.subsets import Selection, select
from dali_pipe.sources.discover import discover
from dali_pipe.tools import duplicates
from trainer.features.embedding_search import Embeddings
from trainer.models.open_clip.files import clip_tokenizer

_MILLION = 1_000_000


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
    indexer, parts = make_indexer(clip_tokenizer(), None, folder / "cache"), discover(f"{folder}/*.csv").parts
    indexer.build(parts[0])
    real, *others = (index_path(indexer.folder, indexer.cache_key, part) for part in parts)
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.symlink_to(real)
        metadata_path(path).symlink_to(metadata_path(real))
    elapsed, memory, kept = in_fresh_process(_select, f"{folder}/*.csv", folder / "cache")
    yield Result(
        "--where over ten million rows", "s", elapsed, details={"process_peak_mb": round(memory), "kept": kept}
    )


def _thumbnails(count: int) -> np.ndarray:
    """Smooth, as photos are. The last tenth are noisy copies of the first."""
    chance, rows = np.random.default_rng(0), np.zeros((count, duplicates.ROW_BYTES), np.uint8)
    for part in np.array_split(rows, count // 10_000):
        grey = chance.normal(size=(len(part), 16, 16)).cumsum(1).cumsum(2).reshape(len(part), -1)
        part[:, :256] = (128 + 6 * grey).clip(2, 253)
    copies = count // 10
    rows[-copies:, :256] = rows[:copies, :256] + chance.integers(-1, 2, (copies, 256), np.int8)
    return rows


def measure_duplicates(bench: Bench) -> Iterator[Result]:
    for count in (_MILLION // 10, _MILLION):
        rows, timings = _thumbnails(count), []
        elapsed = seconds(lambda: timings.append(duplicates.duplicate_groups(rows)))  # noqa: B023
        share = float((timings[0][-count // 10 :] == np.arange(count // 10)).mean())
        yield Result(f"duplicates among {count:,} thumbnails", "s", elapsed, details={"copies_found": share})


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


def _search(path: Path) -> tuple[float, float]:
    before, query = resident_mb("VmRSS"), np.ones(512, np.float32)
    with open(path, "rb") as file:
        return seconds(lambda: Embeddings(str(path), file, "image").nearest(query, 10)), resident_mb("VmHWM") - before


def measure_search(bench: Bench) -> Iterator[Result]:
    rows = np.random.default_rng(0).random((_MILLION, 512), np.float32)
    np.savez(path := bench.scratch / "embedded.npz", key=np.arange(_MILLION).astype("U12"), image=rows)
    del rows
    elapsed, memory = in_fresh_process(_search, path)
    path.unlink()
    yield Result("searching a million rows of width 512", "s", elapsed, details={"added_peak_mb": round(memory)})
