"""The losses as plain formulas on the whole matrix, and fixed inputs for them."""

import contextlib
import itertools

import numpy as np
import torch
import torch.nn.functional as F

from dali_pipe.loading.batch import Batch
from launch.parsing.arguments import parse
from trainer.engine.state import TrainingState
from trainer.engine.step import Stepper
from trainer.jobs.assembly import assemble, build_encoder
from trainer.models.registry import resolve_model
from trainer.runtime.precision import Precision
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.plan import Defaults, make_plan
from trainer.tasks import task_of

LENGTHS = np.array([2, 77, 9, 14, 3, 30, 12, 12, 5, 60, 8, 21, 4, 17, 11, 6])
PAIR_IDS = torch.tensor([7, 1, 2, 7, 3, 4, 5, 5, 6, 7, 8, 9, 10, 1, 11, 12]) + 2**55


TEACHER = {"width": 24, "scale": 30.0}
_ROWS = F.normalize(torch.randn(2, 16, 24, generator=torch.Generator().manual_seed(2)), dim=-1).half()
TEACHER_ROWS = {"teacher_media": _ROWS[0], "teacher_text": _ROWS[1]}


def plain_distillation(contrastive, images, texts, scale, projection):
    taught = [F.normalize(rows.double(), dim=-1) for rows in TEACHER_ROWS.values()]
    ours, theirs = scale * images @ texts.T, TEACHER["scale"] * taught[0] @ taught[1].T
    pairs = ((ours, theirs), (ours.T, theirs.T))
    divergence = sum(F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean") for a, b in pairs) / 2
    cosine = (
        sum(
            F.cosine_similarity(own @ projection.T, rows).mean()
            for own, rows in zip((images, texts), taught, strict=True)
        )
        / 2
    )
    return 0.3 * contrastive + 0.7 * divergence + 4 * (1 - cosine)


def plain_loss(kind, images, texts, scale, bias, pair_ids):
    logits = scale * images @ texts.T
    ids = pair_ids if kind in ("multi-positive", "siglip") else torch.arange(len(logits))
    same = (ids[:, None] == ids).to(logits)
    if kind.endswith("siglip"):
        return -F.logsigmoid((2 * same - 1) * (logits + bias)).sum() / len(logits)
    targets = same / same.sum(1, keepdim=True)
    return sum(-(targets * z.log_softmax(1)).sum(1).mean() for z in (logits, logits.T)) / 2


def graded_loss(kind, documents, queries, scale, bias, document_names, query_names, grades, captions=1):
    """Pair by pair. Vectors and names come for each sample and place, and an empty place is named None."""

    def items(vectors, names, places=slice(None)):
        return [
            (v, n)
            for of in zip(vectors, names, strict=True)
            for v, n in [*zip(*of, strict=True)][places]
            if n is not None
        ]

    total, all_documents, all_queries = 0, items(documents, document_names), items(queries, query_names)
    if kind == "siglip":
        pairs = [*itertools.product(items(documents, document_names, slice(1)), all_queries)]
        pairs += itertools.product(
            items(documents, document_names, slice(1, None)), items(queries, query_names, slice(captions))
        )
        for (document, d), (query, q) in pairs:
            logit = scale * document @ query + bias
            total = total - (grades[d, q] * F.logsigmoid(logit) if (d, q) in grades else F.logsigmoid(-logit))
        return total / len(documents) / captions
    for at, (document, d) in enumerate(items(documents, document_names, slice(1))):
        own = items(queries[at : at + 1], query_names[at : at + 1], slice(captions))
        for query, q in own:
            by_document = [document @ other for other, name in all_queries if (d, name) not in grades]
            by_query = [other @ query for other, name in all_documents if (name, q) not in grades]
            for rivals in (by_document, by_query):
                total = (
                    total
                    - grades[d, q] / len(own) * (scale * torch.stack([document @ query, *rivals])).log_softmax(0)[0]
                )
    return total / len(documents) / 2


def inputs(size=32):
    chance = torch.Generator().manual_seed(1)
    tokens = torch.randint(0, 50, (16, 77), generator=chance) * (torch.arange(77) < torch.tensor(LENGTHS)[:, None])
    tokens[:, 0], tokens[1, 5], tokens[range(16), LENGTHS - 1] = 49406, 0, 49407
    return torch.randn(16, 3, size, size, generator=chance), tokens


def micro_batches(ranks, count):
    images, tokens = inputs()
    own = np.arange(16).reshape(ranks.size, count, -1)[ranks.rank]
    batches = [
        Batch(images[n].to(ranks.device), tokens[n].to(ranks.device), LENGTHS[n], PAIR_IDS[n].to(ranks.device), n)
        for n in own
    ]
    for batch in batches:
        batch.arrays = {name: rows[batch.samples].to(ranks.device) for name, rows in TEACHER_ROWS.items()}
    return batches


def make_stepper(model, ranks, loss="clip", **settings):
    settings = {
        "lr": 1e-2,
        "weight_decay": 0.1,
        "precision": "fp32",
        "compile": False,
        "schedule": "constant",
        "warmup": 0,
        "steps": 10,
    } | settings
    config = TrainConfig(model=model, train_data="unused", output="", loss=loss, global_batch_size=16, **settings)
    torch.manual_seed(0)  # a user's model is built here
    blueprint = resolve_model(config)
    if loss == "siglip":
        blueprint.spec.library.add_logit_bias(blueprint.spec)
    plan = make_plan(config, Defaults(), ranks.size, samples=16, epoch_size=16)
    torch.manual_seed(0)
    encoder = build_encoder(plan.config, blueprint, ranks.device)
    task = task_of(config)(plan.config, encoder, ranks, {"teacher": TEACHER}).to(ranks.device).train()
    if plan.freeze_step == 1:
        task.freeze()
    return Stepper(plan, TrainingState(plan.config, task, Precision(config.precision, ranks.device).set_up_process()))


def gradients(stepper):
    whole = stepper.state.parallel.whole
    return {
        name: whole(torch.zeros_like(own) if own.grad is None else own.grad, name).cpu()
        for name, own in stepper.state.trained.items()
    }


def assert_close(ours, theirs, tolerance=1e-4):
    """Each tensor against its own size, so that a wrong scale on a small gradient shows."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= tolerance * expected.norm() + 1e-7, name


def first_step(model, data, tmp_path, *flags):
    """The run with the gradients of its first step, that step's batches, and its loss."""
    common = ["--model", model, "--train-data", data, "--output", tmp_path / "unused", "--steps", 2]
    arguments = [*common, "--no-augment", "--device", "cpu", *flags]
    run = assemble(parse("train", TrainConfig, list(map(str, arguments))), Ranks())
    with contextlib.closing(run.task.batches(run.data, 0)) as source:
        batches = [next(source) for _ in range(run.plan.accumulation)]
    return run, batches, run.stepper.backward(batches, 1).item()
