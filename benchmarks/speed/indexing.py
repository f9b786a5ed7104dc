"""Indexing on one core, on two ranks, and from a bucket."""

import functools
import json
import os
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import fsspec

from benchmarks.harness.bench import Bench, Result, alternate, seconds
from benchmarks.harness.photos import captions, photo
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.s3_server import WEED, serving
from benchmarks.harness.web_shards import web_captions, write_many_shards, write_web_shard
from benchmarks.speed.s3_reads import Proxy
from dali_pipe import Dataset
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.ranks import Ranks

_SHARDS, _SHARD = 5, 10_000


def index(ranks: Ranks, source: str, caches: Path, context: int = 77) -> int:
    """Each rank is a node with a cache of its own."""
    return len(Dataset(source, clip_tokenizer(context), index_dir=caches / str(ranks.rank), team=ranks))


def _rate(ranks: Ranks, warm_up: str, source: str, scratch: Path) -> float:
    """Of a job that is under way: its libraries are loaded, and it knows the most common words."""
    index(ranks, warm_up, cache := Path(tempfile.mkdtemp(dir=scratch)))
    return _SHARDS * _SHARD / seconds(lambda: index(ranks, source, cache))


def measure_one_core(bench: Bench) -> Iterator[Result]:
    """No two captions are the same."""
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    (folder / "0.jpg").write_bytes(photo(0, 32))
    for number in range(_SHARDS + 1):
        write_web_shard(folder / f"text-{number}.tar", number, _SHARD, 16, with_json=False)
        write_web_shard(folder / f"datacomp-{number}.tar", number * 2, _SHARD, 256)
        common = [f"{text} {number}{at}" for at, text in enumerate(captions(_SHARD))]
        for name, texts in (("table", web_captions(_SHARD, number)), ("common", common)):
            rows = ({"image": f"{at}.jpg", "caption": text} for at, text in enumerate(texts))
            (folder / f"{name}-{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kinds = {
        "common-{}.jsonl": "JSON Lines, common words",
        "table-{}.jsonl": "JSON Lines",
        "text-{}.tar": "shards of tiny images and .txt",
        "datacomp-{}.tar": "shards of 27 KB images, .txt and 13 JSON fields",
    }

    def rate(name: str) -> float:
        sources = (str(folder / name.format(numbers)) for numbers in (0, f"{{1..{_SHARDS}}}"))
        return on_ranks(1, _rate, *sources, folder).value

    for name, rates in alternate({name: functools.partial(rate, name) for name in kinds}, bench.rounds).items():
        rounds = {"rounds": list(map(round, rates))}
        yield Result(f"indexing on one core: {kinds[name]}", "samples/s", statistics.median(rates), details=rounds)


def _index_own_half(ranks: Ranks, source: str, caches: Path) -> None:
    half = ranks.share(sorted(Path(source).iterdir()))
    Dataset(list(half), clip_tokenizer(), index_dir=caches / str(ranks.rank))


def measure_ranks(bench: Bench) -> Iterator[Result]:
    """Two nodes of one core that share no cache. Two processes that exchange nothing show what the cores can give."""
    write_many_shards(folder := Path(tempfile.mkdtemp(dir=bench.scratch)), 24, _SHARD)
    os.sync()

    def elapsed(size: int, work: Callable[..., object]) -> float:
        return on_ranks(size, work, str(folder), Path(tempfile.mkdtemp(dir=bench.scratch))).seconds

    sides: dict[str, tuple[int, Callable[..., object]]]
    sides = {"two": (2, index), "one rank": (1, index), "two separate processes": (2, _index_own_half)}
    times = alternate({name: functools.partial(elapsed, *side) for name, side in sides.items()}, bench.rounds)
    two = times.pop("two")
    for name, others in times.items():
        ratio = statistics.median(other / ours for ours, other in zip(two, others, strict=True))
        medians = statistics.median(two), statistics.median(others)
        yield Result(
            f"240,000 samples on two ranks, against {name}", "s", *medians, {"rounds": [two, others]}, True, ratio
        )


def measure_bucket(bench: Bench) -> Iterator[Result]:
    """Counted by a proxy in front of SeaweedFS, for two nodes that share no cache."""
    if not WEED:
        raise ImportError("needs SeaweedFS's weed")
    folder, shards = Path(tempfile.mkdtemp(dir=bench.scratch)), 60
    sizes = [write_web_shard(folder / f"{size}.tar", 0, size, 256).stat().st_size for size in (_SHARD, 10)]
    with serving() as server, Proxy(server.endpoint) as proxy, mock.patch.dict(os.environ, server.environment):
        (s3 := fsspec.filesystem("s3", skip_instance_cache=True)).mkdir("s3://data")
        for name, count, size in (("large", 2, _SHARD), ("many", shards, 10)):
            for number in range(count):
                s3.put_file(folder / f"{size}.tar", f"s3://data/{name}/{number:02d}.tar")
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        for title, name, context, stored in (
            (f"2 shards of {sizes[0] / 1e6:.0f} MB", "large", 77, 2 * sizes[0]),
            ("the same with another tokenizer", "large", 32, 2 * sizes[0]),
            (f"{shards} tiny shards", "many", 77, shards * sizes[1]),
            ("the same at a later start", "many", 77, shards * sizes[1]),
        ):
            proxy.requests, proxy.bytes_sent = [], 0
            on_ranks(2, index, f"s3://data/{name}", folder / "caches", context)
            requests = Counter("LIST" if "list-type" in line else line.split()[0] for line in proxy.requests)
            yield Result(
                f"{title}: bytes read over bytes stored", "x", proxy.bytes_sent / stored, details=dict(requests)
            )
