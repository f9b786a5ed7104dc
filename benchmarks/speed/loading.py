"""The loader alone, beside webdataset with Pillow and beside DALI's own reader; and the feed under it."""

import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.bench import Bench, Result, against_best_peer, seconds
from benchmarks.harness.photos import photo, write_shards
from benchmarks.harness.sides import in_fresh_process
from dali_pipe import Dataset, ImageTransform, Loader
from dali_pipe.base.processes import usable_cores
from dali_pipe.feed.feed import Feed
from dali_pipe.feed.process import tune_process
from dali_pipe.loading.loader import hardware_decoder_share
from trainer.models.open_clip.files import clip_tokenizer

Timer = Callable[[int], float]  # samples a second, over so many batches


def _batch_size(bench: Bench) -> int:
    return 256 if bench.on_gpu else 64


def _timer(bench: Bench, batches: Iterator[Any]) -> Timer:
    def drain(count: int) -> None:
        for _ in itertools.islice(batches, count):
            pass
        bench.wait()

    def rate(count: int) -> float:
        drain(2 * usable_cores() + 4)  # whatever was prefetched
        return count * _batch_size(bench) / seconds(lambda: drain(count))

    return rate


def _dataset(bench: Bench, source: str | Path) -> Dataset:
    return Dataset(source, clip_tokenizer(), index_dir=bench.scratch)


def ours(bench: Bench, source: str | Path) -> Timer:
    return _timer(bench, iter(Loader(_dataset(bench, source), _batch_size(bench), device=bench.device)))


def with_pillow(bench: Bench, source: str | Path, workers: int) -> Timer:
    """open_clip's own training loader."""
    import open_clip
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    shards = "::".join(part.file.path for part in _dataset(bench, source).parts)
    options = f"--dataset-resampled --train-num-samples 100000000 --batch-size {_batch_size(bench)} --workers {workers}"
    settings = parse_args(["--train-data", shards, *options.split()])
    settings.world_size, settings.rank = 1, 0
    loader = get_wds_dataset(
        settings,
        open_clip.image_transform(224, True),
        True,
        tokenizer=clip_tokenizer(),
        model_traits=open_clip.CLIP.traits,
    ).dataloader
    return _timer(bench, (batch["image"].to(bench.device, non_blocking=True) for batch in loader))


def with_dali_reader(bench: Bench, source: str | Path) -> Timer:
    """The same decoding, crop, resize and normalisation. It reads captions as bytes, and does not tokenize them."""
    from nvidia.dali import Pipeline, fn, types

    transform, threads = ImageTransform(), usable_cores()
    decoder = {"device": "mixed", "hw_decoder_load": hardware_decoder_share(threads)} if bench.on_gpu else {}
    with (pipeline := Pipeline(_batch_size(bench), threads, 0 if bench.on_gpu else None, prefetch_queue_depth=3)):
        paths = [part.file.path for part in _dataset(bench, source).parts]
        encoded, text = fn.readers.webdataset(paths=paths, ext=["jpg", "txt"], random_shuffle=True)
        crop = {"random_area": transform.crop_scale, "random_aspect_ratio": transform.crop_ratio}
        images = fn.decoders.image_random_crop(encoded, **crop, jpeg_fancy_upsampling=True, **decoder)
        images = fn.resize(images, size=[224.0, 224.0], interp_type=types.INTERP_CUBIC, antialias=True)
        scaled = {name: [255 * value for value in getattr(transform, name)] for name in ("mean", "std")}
        pipeline.set_outputs(fn.crop_mirror_normalize(images, **scaled, output_layout="HWC"), text)
    return _timer(bench, (torch.from_dlpack(pipeline.run()[0].as_tensor()) for _ in itertools.count()))


def measure_loaders(bench: Bench) -> Iterator[Result]:
    sources = (
        {"the given shards": bench.data} if bench.data else {f"{side} px": bench.shards(side) for side in (256, 500)}
    )
    cores = usable_cores()
    for label, source in sources.items():
        _dataset(bench, source)
        recipes: dict[str, tuple[Any, ...]] = {"ours": (ours, bench, source), "DALI": (with_dali_reader, bench, source)}
        counts = [cores] if bench.on_gpu else [cores, cores + 1]
        recipes |= {f"Pillow, {workers} workers": (with_pillow, bench, source, workers) for workers in counts}
        rates = bench.compare(recipes, (1,), 120 if bench.on_gpu else 36)
        for peer, title in (("Pillow", "webdataset with Pillow"), ("DALI", "DALI's reader")):
            chosen = {name: values for name, values in rates.items() if name.startswith(("ours", peer))}
            yield against_best_peer(f"loader, {label}, against {title}", chosen)


def _feed_rate(dataset: Dataset) -> float:
    tune_process()
    batches = Feed(Loader(dataset, 256, device="cpu").plan).batches(0)
    return statistics.median(25_600 / seconds(lambda: sum(1 for _ in itertools.islice(batches, 100))) for _ in range(9))


def measure_feed(bench: Bench) -> Iterator[Result]:
    dataset = _dataset(bench, bench.data or bench.shards(256))
    stored = {"kb_per_sample": round(sum(part.file.size for part in dataset.parts) / len(dataset) / 1000)}
    yield Result(
        "feed alone (order, read, tokens), one process",
        "samples/s",
        in_fresh_process(_feed_rate, dataset),
        details=stored,
    )


def measure_bad_samples(bench: Bench) -> Iterator[Result]:
    good = photo(0, 256)
    tables = good.index(b"\xff\xc4")
    hidden = good[: tables + 5] + b"\xff" * 16 + good[tables + 21 :]  # passes the header check, and fails inside DALI
    folder = Path(tempfile.mkdtemp(dir=bench.scratch))
    spoiled = {
        "ours": write_shards(folder / "usual", 2560, 256, bad=[b"", good[: len(good) // 2], b"<html>404</html>"]),
        "hidden": write_shards(folder / "hidden", 2560, 256, bad=[hidden], bad_every=256),
        "clean": write_shards(folder / "clean", 2560, 256),
    }
    epoch = 2560 // _batch_size(bench)
    rates = bench.compare({name: (ours, bench, source) for name, source in spoiled.items()}, (1,), epoch)
    yield against_best_peer(
        "loader with 1% bad images, against none", {name: rates[name] for name in ("ours", "clean")}
    )
    extra = 2560 / statistics.median(rates["hidden"]) - 2560 / statistics.median(rates["clean"])
    yield Result("recovery from a failure inside DALI", "s", extra / 10, details={"batch": _batch_size(bench)})
