"""Which pairs are positives, and the logit scale's clamp."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dali_pipe import Dataset, Loader
from tests.samples import COLOURS, TINY_MODEL, encode, metrics, picture, write_model, write_rows
from tests.trainer.reference import make_stepper
from trainer.losses import tiles
from trainer.losses.contrastive import CONTRASTIVE_LOSSES, IDS
from trainer.losses.matches import Matches, match_mask
from trainer.runtime.ranks import Ranks


def plain_loss(kind, logits, samples):
    """An image and a caption match if some group has both."""
    linked = {(a[0], b[2]) for a, b in itertools.product(samples, samples) if a[1] == b[1]}
    same = torch.tensor([[(row[0], column[2]) in linked for column in samples] for row in samples]).double()
    if kind == "siglip":
        return -F.logsigmoid((2 * same - 1) * logits).sum() / len(logits)
    sides = ((same, logits), (same.T, logits.T))
    return sum(F.cross_entropy(own, truth / truth.sum(1, keepdim=True)) for truth, own in sides) / 2


@pytest.mark.parametrize("kind", ["siglip", "multi-positive"])
@given(st.lists(st.tuples(*[st.sampled_from([-(2**62), -1, 0, 3, 5, 8, 2**62])] * 3), min_size=2, max_size=9))
def test_losses_and_gradients_equal_the_formula(kind, samples):
    torch.manual_seed(0)
    leaves = [*F.normalize(torch.randn(2, len(samples), 4), dim=-1), torch.tensor(9.0), torch.tensor(-2.0)]
    ours, theirs = (
        [leaf.to(dtype, copy=True).requires_grad_() for leaf in leaves] for dtype in (torch.float, torch.double)
    )
    outputs = dict(
        zip(("media", "text", "logit_scale", "logit_bias", *IDS), [*ours, *torch.tensor(samples).T], strict=True)
    )
    expected = plain_loss(kind, theirs[2] * theirs[0] @ theirs[1].T + theirs[3], samples)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setitem(tiles.TILE_ELEMENTS, "cpu", 20)
        assert CONTRASTIVE_LOSSES[kind]().of_set(outputs, Ranks()) == pytest.approx(expected.item(), rel=1e-5, abs=1e-5)
        with torch.enable_grad():
            found = torch.autograd.grad(CONTRASTIVE_LOSSES[kind]()(outputs, [], Ranks())[0], ours)
    for gradient, wanted in zip(found, torch.autograd.grad(expected, theirs), strict=True):
        torch.testing.assert_close(gradient.double(), wanted, atol=1e-5, rtol=1e-4)


def test_chance_counts_the_positives():
    loss, classes = CONTRASTIVE_LOSSES["siglip"](), torch.arange(16) % 4
    blind = {"media": torch.zeros(16, 2), "text": torch.zeros(16, 2), "logit_scale": torch.tensor(1.0)}
    blind |= {"logit_bias": torch.tensor(math.log(1 / 3)), "pair_ids": torch.arange(16), "caption_ids": classes}
    assert loss(blind, [], Ranks())[0].item() == pytest.approx(loss.at_chance(16, Ranks()))


@pytest.mark.parametrize(
    ("start", "bias", "most"), [(4.76, -12.9, None), (4.76, None, math.exp(4.76)), (4.6051, None, 100)]
)
def test_the_clamp_is_the_softmaxs_and_lowers_no_scale(train, tmp_path, monkeypatch, start, bias, most):
    from trainer.tasks.contrastive import Contrastive

    monkeypatch.setattr(Contrastive, "begin_step", lambda self, step: self.encoder.logit_scale.data.add_(0.1))
    model = write_model(tmp_path / "model", TINY_MODEL | {"init_logit_scale": start, "init_logit_bias": bias})
    train("--lr", 1e-9, model=model, steps=1)
    train("--lr", 1e-9, "--new-schedule", model=model, steps=2)
    assert metrics(tmp_path / "run")[-1]["logit_scale"] == pytest.approx(most or math.exp(start + 0.2), rel=1e-5)


def test_equal_captions_and_groups_need_no_flag(train, tmp_path):
    rows = [{"image": encode(picture(n)), "caption": list(COLOURS)[n % 4], "kind": n % 4} for n in range(8)]
    table = write_rows(tmp_path / "set", rows)
    options = ["--loss", "siglip", "--val-data", table]
    train(*options, data=table, steps=1)
    train(*options, "--group-column", "kind", data=table, steps=1, run="grouped")
    for file in ("metrics.jsonl", "validation.jsonl"):
        assert metrics(tmp_path / "run", file)[0]["loss"] == pytest.approx(
            metrics(tmp_path / "grouped", file)[0]["loss"]
        )
    paired = write_rows(tmp_path / "paired", [row | {"pair_id": row["kind"]} for row in rows])
    train(data=paired, steps=1, run="paired")
    assert "loss: multi-positive" in (tmp_path / "paired/resolved.yaml").read_text()


def test_a_photo_is_a_hit_for_each_of_its_queries(daliclip, tiny_weights, tmp_path):
    rows = [{"image": f"{n}.jpg", "caption": query} for n in range(2) for query in ("one", "two")]
    for number in range(2):
        (tmp_path / f"{number}.jpg").write_bytes(encode(picture(number)))
    table = write_rows(tmp_path, [row | {"query": row["caption"]} for row in rows])
    options = ["--caption-column", "caption", "--group-column", "query", "--json"]
    scores = daliclip("eval", "--model", tiny_weights, "--data", table, *options).json()
    assert scores["text_to_image_r1"] == scores["image_to_text_r1"] == 1


def test_a_caption_that_was_not_drawn_is_no_negative(tokenizer, tmp_path):
    rows = [{"image": encode(picture(n)), "caption": [f"{n % 4} {word}" for word in "abc"]} for n in range(16)]
    batch = next(iter(Loader(Dataset(write_rows(tmp_path, rows), tokenizer), 16, device="cpu")))
    outputs = dict(zip(IDS, (batch.identities[0], batch.pair_ids, batch.identities[1]), strict=True))
    matches = CONTRASTIVE_LOSSES["siglip"]()._matches(outputs | {"all_caption_ids": batch.identities[2:].T}, Ranks())
    assert match_mask(*matches).tolist() == (batch.samples[:, None] % 4 == batch.samples % 4).tolist()


def test_a_rank_may_have_no_row_of_a_validation_set():
    outputs = {"media": torch.ones(1, 2), "text": torch.ones(1, 2), "logit_scale": torch.tensor(1.0)}
    ids = torch.zeros(3, 1).long()
    pairs = tiles.Pairs(
        outputs["media"][:0], outputs["text"], 0, Matches.of(ids, ids[0, :0], ids[2]), *[torch.tensor(1.0)] * 2
    )
    assert tiles._positive_logits(pairs, Ranks(), None, tiles.TileWork()) == 0


def test_a_run_of_format_1_is_validated_as_it_was(tiny_model):
    task = make_stepper(tiny_model, Ranks(), "siglip").task
    media, same = F.normalize(torch.randn(4, 8), dim=-1), torch.zeros(4, dtype=torch.int64)
    outputs = {"media": media, "text": media, "logit_scale": torch.tensor(10.0), "logit_bias": torch.tensor(-10.0)}
    outputs |= {"media_ids": torch.arange(4), "pair_ids": torch.arange(4), "caption_ids": same}
    task.keep_format_1_rules()
    expected = -F.logsigmoid((2 * torch.eye(4) - 1) * (10 * media @ media.T - 10)).sum() / 4
    assert task.objective.of_set(outputs, Ranks()) == pytest.approx(expected.item(), rel=1e-5)
