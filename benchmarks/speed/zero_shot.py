"""A whole zero-shot evaluation of a 1,000-class set, beside CLIP_benchmark's."""

import io
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import trainer
from benchmarks.harness.bench import Bench, Result, against_best_peer, resident_mb, seconds
from benchmarks.harness.models import TINY_VIT, model_config, save_model
from benchmarks.harness.photos import photo
from benchmarks.harness.sides import in_fresh_process
from dali_pipe.base.processes import usable_cores
from dali_pipe.sources.class_names import imagenet, imagenet_templates

_PROMPTS_AN_IMAGE = 1.6  # ImageNet has 80,000 and 50,000


def _write_set(folder: Path, images: int, templates: int) -> Path:
    (folder / "test").mkdir(parents=True)
    (folder / "classnames.txt").write_text("\n".join(imagenet().values()))
    chosen = imagenet_templates()[:: 80 // templates]
    (folder / "zeroshot_classification_templates.txt").write_text("\n".join(chosen).replace("{}", "{c}"))
    photos, shards = [photo(number, 375) for number in range(32)], max(2, usable_cores())
    (folder / "test/nshards.txt").write_text(str(shards))
    for shard in range(shards):
        with tarfile.open(folder / f"test/{shard}.tar", "w") as archive:
            for number in range(shard, images, shards):
                for suffix, data in (("jpg", photos[number % 32]), ("cls", b"%d" % (number % 1000))):
                    (member := tarfile.TarInfo(f"s{number:07}.{suffix}")).size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return folder


def _with_weights(model: str) -> str:
    import open_clip

    torch.save(open_clip.create_model(model).state_dict(), f"{model.partition(':')[2]}/open_clip_pytorch_model.bin")
    return model


def _ours(model: str, device: str) -> Callable[[Path, int], float]:
    def rate(data: Path, images: int) -> float:
        with tempfile.TemporaryDirectory() as cache:  # so that indexing counts
            return images / seconds(lambda: trainer.evaluate(model, data, device=device, index_dir=cache))

    return rate


def _theirs(model: str, device: str) -> Callable[[Path, int], float]:
    import open_clip
    from clip_benchmark.datasets.builder import build_wds_dataset
    from clip_benchmark.metrics.zeroshot_classification import run_classification, zero_shot_classifier

    def work(data: Path) -> None:
        net, _, transform = open_clip.create_model_and_transforms(model, device=device)
        dataset = build_wds_dataset("set", transform, data_dir=str(data))
        loader = torch.utils.data.DataLoader(
            dataset.batched(64), None, num_workers=usable_cores(), multiprocessing_context="fork"
        )
        # Its `evaluate` is these two and a top-k, which fails with today's NumPy.
        tokenizer, amp = open_clip.get_tokenizer(model), device == "cuda"
        classifier = zero_shot_classifier(net.eval(), tokenizer, dataset.classes, dataset.templates, device, amp)
        run_classification(net, classifier, loader, device, amp)

    return lambda data, images: images / seconds(lambda: work(data))


def measure_zero_shot(bench: Bench) -> Iterator[Result]:
    templates = 80 if bench.on_gpu else 2
    images = round(1000 * templates / _PROMPTS_AN_IMAGE)
    data, small = _write_set(bench.scratch / "classes", images, templates), _write_set(bench.scratch / "few", 8, 1)
    (small / "classnames.txt").write_text("\n".join(list(imagenet().values())[:8]))
    model = _with_weights(save_model(model_config("ViT-B-32"), bench.scratch / "zero-shot"))
    sides = {"ours": (_ours, model, bench.device), "CLIP_benchmark": (_theirs, model, bench.device)}
    rates = bench.compare(sides, (small, 8), data, images)
    yield against_best_peer(f"ViT-B/32 on 1,000 classes, {templates} prompts each, and {images:,} images", rates)


def _peak_of_suite(model: str, data: Path, count: int, device: str) -> float:
    trainer.evaluate(model, [f"set{number}={data}" for number in range(count)], device=device)
    return resident_mb()


def measure_suite_memory(bench: Bench) -> Iterator[Result]:
    data = _write_set(bench.scratch / "suite", 256, 1)
    model = _with_weights(save_model(TINY_VIT, bench.scratch / "tiny"))
    few, many = (in_fresh_process(_peak_of_suite, model, data, count, bench.device) for count in (10, 30))
    yield Result("peak memory for 30 sets, against ten", "MB", many, few, lower_is_better=True)
