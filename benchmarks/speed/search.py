"""A step with negative captions beside Sentence Transformers', and ranking a large corpus."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image

import trainer
from benchmarks.harness.bench import Bench, Result, against_best_peer, resident_mb, seconds
from benchmarks.harness.models import TINY_VIT, model_config, save_model
from benchmarks.harness.photos import captions, photo
from benchmarks.harness.sides import in_fresh_process
from trainer.jobs.assembly import assemble
from trainer.runtime.ranks import join_ranks

NEGATIVES, SIGLIP = 4, "google/siglip-base-patch16-224"
_BATCH = {"cpu": {"CLIP B/32": 16, "SigLIP B/16": 4}, "cuda": {"CLIP B/32": 256, "SigLIP B/16": 128}}
_QUERIES = 1000


def _write_table(folder: Path, count: int) -> Path:
    folder.mkdir()
    texts = iter(captions(count * (1 + NEGATIVES)))
    with open(folder / "rows.jsonl", "w") as file:
        for number in range(count):
            (folder / f"{number}.jpg").write_bytes(photo(number, 224))
            own, *negatives = itertools.islice(texts, 1 + NEGATIVES)
            print(json.dumps({"image": f"{number}.jpg", "caption": own, "negative_captions": negatives}), file=file)
    return folder / "rows.jsonl"


def _rate(bench: Bench, size: int, step: Callable[[], object]) -> Callable[[], float]:
    return lambda: size / bench.seconds(step, 10 if bench.on_gpu else 1)


def _ours(bench: Bench, model: str, table: Path, size: int) -> Callable[[], float]:
    job = {"model": f"transformers:{model}", "train_data": table, "output": bench.scratch / "none", "steps": 10**6}
    config = trainer.TrainConfig(**job, batch_size=size, compile=bench.we_compile, index_dir=str(bench.scratch))  # type: ignore[arg-type]
    run = assemble(config, join_ranks(bench.device))
    with contextlib.closing(run.task.batches(run.data, 0)) as batches:
        batch = next(batches)
    return _rate(bench, size, lambda: run.stepper.step([batch], 1))


def _peer(bench: Bench, model: str, table: Path, size: int) -> Callable[[], float]:
    """Its loss on prepared inputs, with fused AdamW. SigLIP is right only with its whole padding."""
    from sentence_transformers import SentenceTransformer, util
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    net = SentenceTransformer(model, device=bench.device).train()
    net[0].processing_kwargs = {"text": {"padding": "max_length"}} if model == SIGLIP else {}
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    texts = zip(*([row["caption"], *row["negative_captions"]] for row in rows), strict=True)
    columns = [[Image.open(table.parent / row["image"]) for row in rows], *map(list, texts)]
    features = [util.batch_to_device(net.preprocess(column), net.device) for column in columns]
    loss, optimizer = MultipleNegativesRankingLoss(net), torch.optim.AdamW(net.parameters(), 1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(bench.device, torch.bfloat16, enabled=bench.on_gpu):
            value = loss([dict(column) for column in features], None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)  # as its trainer does
        optimizer.step()

    return _rate(bench, size, step)


def measure_negatives(bench: Bench) -> Iterator[Result]:
    clip = save_model(model_config("ViT-B-32"), bench.scratch / "clip", through_transformers=True)
    for (title, size), model in zip(_BATCH[bench.device].items(), (clip.partition(":")[2], SIGLIP), strict=True):
        job = bench, model, _write_table(bench.scratch / f"negatives-{size}", size), size
        rates = bench.compare({"ours": (_ours, *job), "Sentence Transformers": (_peer, *job)}, ())
        yield against_best_peer(f"{title} step with {NEGATIVES} negative captions", rates, batch=size)


def _rank(folder: Path, model: str, size: int) -> tuple[float, float]:
    files = {"queries": str(folder / "queries.tsv"), "judgements": str(folder / "judgements.tsv")}
    options = {"id_column": "id", "index_dir": str(folder / "cache"), "batch_size": 512}
    return seconds(lambda: trainer.evaluate(model, str(folder / f"{size}.csv"), **files, **options)), resident_mb()


def measure_corpus(bench: Bench) -> Iterator[Result]:
    """All of `eval`, with indexing and decoding. The images and the model are tiny, but the vectors are not."""
    (folder := bench.scratch / "corpus").mkdir()
    small = {"image_size": 16, "patch_size": 16, "width": 32, "head_width": 32, "layers": 1}
    model = save_model(TINY_VIT | {"embed_dim": 512, "vision_cfg": small}, folder / "model")
    trainer.train(trainer.TrainConfig(model=model, train_data=("synthetic",), output=str(folder / "run"), steps=1))
    for number in range(4096):
        (folder / f"{number}.jpg").write_bytes(photo(number, 16))
    (folder / "queries.tsv").write_text("".join(f"{at}\t{text}\n" for at, text in enumerate(captions(_QUERIES))))
    (folder / "judgements.tsv").write_text("".join(f"{at}\t{7 * at}\t1\n" for at in range(_QUERIES)))
    for size in (100_000, 1_000_000):
        (folder / f"{size}.csv").write_text("id,image\n" + "".join(f"{at},{at % 4096}.jpg\n" for at in range(size)))
        taken, peak = in_fresh_process(_rank, folder, str(folder / "run"), size)
        yield Result(
            f"ranking {size:,} documents, peak memory", "MB", peak, details={"seconds": taken}, lower_is_better=True
        )
