"""Each pass over a whole set, at two sizes ten times apart, under a cap on memory.

A model's outputs and the thumbnails are made up, since computing them would take days on a CPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness.bench import Bench, Result
from benchmarks.harness.ranks import on_ranks
from benchmarks.harness.web_shards import write_many_shards
from dali_pipe import Dataset, ImageTransform, Selection, SideArray, SourceOptions, select
from dali_pipe.feed.order import Order
from dali_pipe.index.metadata import read_columns
from dali_pipe.tools import duplicates
from dali_pipe.tools.judging import Checks, judged
from dali_pipe.tools.outputs import EMBEDDINGS_LIST
from dali_pipe.tools.verdict_file import write_verdicts
from dali_pipe.tools.verdict_sheet import curation_sheet
from trainer.data.filling import fill, media_keys, stretch_by_stretch
from trainer.features.embedding_file import write_part
from trainer.features.embedding_search import Embeddings
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.ranks import Ranks

SHARDS, _SHARD, _WIDTH = (50, 500), 10_000, 64
_COPY_EVERY = 500  # samples


def _open(ranks: Ranks, folder: Path) -> Dataset:
    """Each rank is a node with a cache of its own."""
    options = SourceOptions(group_column="group")
    return Dataset(folder / "shards", clip_tokenizer(), options, folder / f"cache-{ranks.rank}", team=ranks)


def _index(ranks: Ranks, folder: Path) -> dict[str, Any]:
    dataset = _open(ranks, folder)
    stored = sum(file.stat().st_size for file in dataset.cache.folder.glob("??/*"))
    return {"cache_bytes_a_sample": round(stored / len(dataset))}


def _seconds_to_step_1(folder: Path) -> float:
    arguments = ["--model", "ViT-B-32", "--train-data", folder / "shards", "--group-column", "group", "--steps", 1]
    arguments += ["--index-dir", folder / "cache-0", "--output", tempfile.mkdtemp(dir=folder), "--batch-size", 2]
    command = [sys.executable, "-m", "launch", "train", *map(str, arguments), "--device", "cpu", "--nproc", "2"]
    began = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr
        (elapsed,) = [time.perf_counter() - began for line in job.stderr if line.startswith("step 1/")]
    return elapsed


def _thumbnails(span: range, chance: np.random.Generator) -> np.ndarray:
    """Smooth, as photos are. Some are copies of their neighbours."""
    rows = np.zeros((len(span), duplicates.ROW_BYTES), np.uint8)
    grey = chance.standard_normal((len(span), 16, 16), np.float32).cumsum(1).cumsum(2).reshape(len(span), -1)
    rows[:, :256], rows[:, -8:] = (128 + 6 * grey).clip(0, 255), np.array([8, 8], "<u4").view(np.uint8)
    copies = np.flatnonzero(np.array(span[1:]) % _COPY_EVERY == 1)
    rows[copies + 1] = rows[copies]
    return rows


def _arrays(ranks: Ranks, dataset: Dataset, computed: list[int]) -> list[SideArray]:
    def filled(name: str, width: int, dtype: str) -> SideArray:
        def compute(span: range, view: int) -> Any:
            computed.append(len(span))
            chance = np.random.default_rng([span.start, len(name)])
            return _thumbnails(span, chance) if dtype == "u1" else chance.random((len(span), width), np.float32) / 8

        array = SideArray(dataset.cache.folder / "arrays" / name, width, dtype, name == "text")
        return fill(array, dataset, media_keys(dataset, ranks), lambda _: stretch_by_stretch(compute), ranks, name)

    return [filled("media", _WIDTH, "<f2"), filled("text", _WIDTH, "<f2"), filled("small", duplicates.ROW_BYTES, "u1")]


def _store_features(ranks: Ranks, folder: Path) -> dict[str, Any]:
    arrays = _arrays(ranks, _open(ranks, folder), computed := list[int]())
    return {"samples_computed": sum(ranks.gather(sum(computed))) // len(arrays), "files": len(arrays[0].files)}


def _read_features(ranks: Ranks, folder: Path) -> dict[str, Any]:
    """As one of 64 ranks."""
    array, opened = _arrays(ranks, dataset := _open(ranks, folder), [])[0], []
    order = Order([len(dataset)], 0, 64 * 512)
    with mock.patch("os.open", side_effect=os.open) as watched:
        for step in range(200):
            array.read(order.draw(step * order.slots + np.arange(512)).samples)
            opened.append(watched.call_count)
    return {"opened_by_the_first_100_batches": opened[99], "by_the_next_100": opened[-1] - opened[99]}


def _curate(ranks: Ranks, folder: Path) -> dict[str, Any]:
    media, text, thumbnails = _arrays(ranks, dataset := _open(ranks, folder), [])
    with judged(dataset, Checks((media, text), thumbnails, 4, True, 0.3), ImageTransform(), ranks) as verdicts:
        if verdicts:
            write_verdicts(str(folder / "kept.parquet"), verdicts, dataset, clip_tokenizer())
            curation_sheet(dataset, verdicts, ImageTransform())
        return {"verdicts": verdicts and verdicts.counts()}


def _select(ranks: Ranks, folder: Path, selection: Selection) -> dict[str, Any]:
    return {"samples": len(select(_open(ranks, folder), selection, clip_tokenizer()))}


def _write_uids(ranks: Ranks, folder: Path) -> None:
    """Every third, as DataComp's subsets hold them."""
    stretches = read_columns(_open(ranks, folder).metadata_files(clip_tokenizer()), ["uid"])
    uids = b"".join(bytes.fromhex("".join(columns["uid"].to_pylist()[::3])) for columns in stretches)
    np.save(folder / "uids.npy", np.frombuffer(uids, ">u8,>u8").astype("u8,u8"))


def _write_embeddings(folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    chance, names = np.random.default_rng(0), [f"{start}.npz" for start in range(0, count, 10 * _SHARD)]
    for name in names:
        keys = np.char.add(name, np.arange(10 * _SHARD).astype("U6"))
        with open(folder / name, "wb") as file:
            write_part(file, {"key": keys, "image": chance.random((len(keys), _WIDTH), np.float32)}, {})
    (folder / EMBEDDINGS_LIST).write_text(json.dumps({"parts": names}))


def _search(ranks: Ranks, folder: Path) -> dict[str, Any]:
    return {"hits": len(Embeddings(str(folder), "image").nearest(np.ones(_WIDTH, np.float32), 10))}


def measure_scale(bench: Bench) -> Iterator[Result]:
    """It needs about 22 GB of disk."""
    for shards in SHARDS:
        with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
            yield from at_size(Path(folder), shards)


def at_size(folder: Path, shards: int) -> Iterator[Result]:
    count = shards * _SHARD

    def measured(title: str, size: int, work: Callable[..., dict[str, Any]], *arguments: Any) -> Result:
        details, elapsed, memory = on_ranks(size, work, *(arguments or [folder]))
        return Result(f"{count:,} samples: {title}", "s", elapsed, details={"added_peak_mb": memory} | details)

    write_many_shards(folder / "shards", shards, _SHARD)
    yield measured("indexing on two ranks", 2, _index)
    yield Result(f"{count:,} samples: a later start of two ranks, to step 1", "s", _seconds_to_step_1(folder))
    yield measured("storing features on two ranks", 2, _store_features)
    yield measured("reading cached features", 1, _read_features)
    yield measured("curate's verdicts and output on two ranks", 2, _curate)
    on_ranks(1, _write_uids, folder)
    for title, selection in {
        "--keys with curate's output": Selection(keys=str(folder / "kept.parquet")),
        "--keys with DataComp's uids": Selection(keys=str(folder / "uids.npy")),
        "--val-split 0.05 with groups": Selection(val_split=0.05, held_out=True),
    }.items():
        yield measured(title, 1, _select, folder, selection)
    _write_embeddings(folder / "embedded", count)
    yield measured("search", 1, _search, folder / "embedded")
    write_many_shards(folder / "shards", shards + 1, _SHARD)
    yield measured("storing features after adding a shard", 2, _store_features)
