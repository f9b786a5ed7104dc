"""How reading and opening behave at scale."""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.bench import Bench, Result, resident_mb, seconds
from benchmarks.harness.photos import write_shards
from benchmarks.harness.sides import in_fresh_process
from benchmarks.harness.web_shards import link_indexes
from dali_pipe import Dataset, Loader
from dali_pipe.feed.feed import Feed
from dali_pipe.storage import fs
from trainer.models.open_clip.files import clip_tokenizer


def _linked_shards(bench: Bench, shards: int, samples: int, side: int) -> Path:
    """Many names for one shard, which takes neither time nor room."""
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    original = write_shards(folder / "original", samples, side, samples) / "00000.tar"
    (folder / "shards").mkdir()
    for number in range(shards):
        (folder / f"shards/{number:06d}.tar").symlink_to(original)
    return folder / "shards"


def measure_reads(bench: Bench) -> Iterator[Result]:
    """One epoch on 64 simulated ranks, and then one of those ranks with 20 ms added to every read."""
    dataset = Dataset(_linked_shards(bench, 128, 1000, 256), clip_tokenizer(), index_dir=bench.scratch)
    sizes, read, latency = [], fs.read_pieces_and_stat, 0.0

    def watched(path: str, pieces: Sequence[tuple[int, int]], file_size: int) -> tuple[list[bytes], fs.Stat]:
        sizes.append(max(stop for _, stop in pieces) - min(start for start, _ in pieces))
        if latency:
            time.sleep(latency)
        return read(path, pieces, file_size)

    def draw(rank: int, batch_size: int, count: int) -> None:
        batches = Feed(Loader(dataset, batch_size, rank=rank, world_size=64, device="cpu").plan).batches(0)
        sum(1 for _ in itertools.islice(batches, count))

    fs.read_pieces_and_stat = watched
    try:
        for rank in range(64):
            draw(rank, 16, len(dataset) // 1024)
        stored = sum(part.file.size for part in dataset.parts)
        yield Result(
            "64 ranks: bytes read in an epoch over bytes stored",
            "x",
            sum(sizes) / stored,
            details={"global_batch": 1024},
        )
        yield Result("64 ranks: samples per read", "samples", len(dataset) / len(sizes))
        latency = 0.02
        for size in (16, 256):
            rate = 200 * size / seconds(lambda size=size: draw(0, size, 200))  # type: ignore[misc]
            yield Result(f"one of 64 ranks at 20 ms a read, batch {size}", "samples/s", rate)
    finally:
        fs.read_pieces_and_stat = read


def _open_and_seek(source: Path, cache: Path) -> dict[str, Any]:
    tokenizer = clip_tokenizer()
    before, started = resident_mb("VmRSS"), time.perf_counter()
    dataset = Dataset(source, tokenizer, index_dir=cache)
    feed = Feed(Loader(dataset, 256, world_size=64, device="cpu").plan)
    timings = {
        "seconds": time.perf_counter() - started,
        "added_peak_mb": round(resident_mb() - before),
        "samples": len(dataset),
    }
    seeks = {
        step: round(float(np.median([seconds(functools.partial(feed.batch, step)) for _ in range(5)])), 4)
        for step in (0, 10**6)
    }
    return timings | {"seconds_to_seek_to_step": seeks}


def measure_opening(bench: Bench) -> Iterator[Result]:
    """100,000 shards of 10,000 samples, whose indexes are links to one real index."""
    source, cache = _linked_shards(bench, 100_000, 10_000, 16), Path(tempfile.mkdtemp(dir=bench.scratch))
    link_indexes(str(source), cache)
    Dataset(source, clip_tokenizer(), index_dir=cache)
    timings = in_fresh_process(_open_and_seek, source, cache)
    yield Result("opening a billion samples", "s", timings.pop("seconds"), details=timings)
