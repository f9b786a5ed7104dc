"""Several captions for each image, and the decoder's loss."""

import json
import re
from collections import Counter

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dali_pipe import Dataset, ImageTransform, SourceOptions
from dali_pipe.feed.captions import choose_captions
from dali_pipe.feed.feed import Feed, FeedPlan
from dali_pipe.feed.layout import Layout
from dali_pipe.feed.order import Order
from tests.samples import (
    TINY_MODEL,
    encode,
    metrics,
    picture,
    same_weights,
    weights,
    with_weights,
    write_model,
    write_tar,
)
from tests.trainer.reference import assert_close, first_step, gradients
from trainer.losses import captions as caption_loss
from trainer.store import checkpoint

TEXT = TINY_MODEL["text_cfg"] | {"context_length": 12}
POOLED = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True}
COCA = {
    "custom_text": True,
    "embed_dim": TEXT["width"],
    "vision_cfg": TINY_MODEL["vision_cfg"] | POOLED,
    "text_cfg": TEXT | {"embed_cls": True, "output_tokens": True},
    "multimodal_cfg": TEXT,
}
MAMMUT = {
    "embed_dim": TEXT["width"],
    "vision_cfg": TINY_MODEL["vision_cfg"] | {"output_tokens": True, "pool_type": "avg"},
    "multimodal_cfg": TEXT | {"layers": 3, "cross_attn_ratio": 2},
}
MODERN = {"text_arch": "modern", "pos_embed": "rope", "bos_id": 49406, "eos_id": 49407}
DECODERS = {
    "coca": COCA,
    "coca 2": COCA | {"text_cfg": COCA["text_cfg"] | {"correct_cls_mask": True}},
    "modern coca": COCA | {"text_cfg": TEXT | MODERN | {"pool_type": "eos", "output_tokens": True}},
    "mammut": MAMMUT,
    "first mammut": MAMMUT | {"multimodal_cfg": TEXT | {"pool_type": "avg_all", "use_pad_mask": False}},
}


def captions_of(number):
    """One to three. Some fill the context, or nearly, and "!" in a word has the id of the padding."""
    return [f"photo {number} " + "very " * (number % 10), f"wow !? {number}", f"n {number}"][: 1 + number % 3]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    for number in range(12):
        (folder / f"{number}.png").write_bytes(encode(picture(number, (32, 32)), "PNG"))
    rows = ({"image": f"{number}.png", "captions": captions_of(number)} for number in range(12))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def peers_inputs(model, data, batches):
    net, _, transform = open_clip.create_model_and_transforms(model)
    numbers = np.concatenate([batch.samples for batch in batches]).tolist()
    return net, numbers, torch.stack([transform(Image.open(data.parent / f"{number}.png")) for number in numbers])


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_each_caption_is_a_positive_in_its_turn(tiny_weights, uneven, tmp_path, kind):
    flags = ["--captions-per-image", 3, "--loss", kind, "--batch-size", 4, "--global-batch-size", 12]
    run, batches, found = first_step(tiny_weights, uneven, tmp_path, *flags)
    net, numbers, pixels = peers_inputs(tiny_weights, uneven, batches)
    tokenize, images, losses = (
        open_clip.get_tokenizer(tiny_weights),
        net.double().encode_image(pixels.double(), True),
        [],
    )
    firsts = torch.cat([batch.tokens[:4] for batch in batches]).tolist()
    for turn in range(3):
        own = [tokenize(captions_of(number)).tolist() for number in numbers]
        texts = [of[(of.index(first) + turn) % len(of)] for of, first in zip(own, firsts, strict=True)]
        logits, eye = (
            net.logit_scale.exp() * images @ net.encode_text(torch.tensor(texts), True).T,
            torch.eye(12).double(),
        )
        softmax = (F.cross_entropy(logits, eye) + F.cross_entropy(logits.T, eye)) / 2
        losses.append(softmax if kind == "clip" else -F.logsigmoid((2 * eye - 1) * (logits - 10)).sum() / 12)
    (expected := sum(losses) / 3).backward()
    assert found == pytest.approx(expected.item(), rel=1e-4)
    ours = {name: of.double() for name, of in gradients(run.stepper).items() if name != "logit_bias"}
    assert_close(ours, {name: tensor.grad for name, tensor in net.named_parameters()}, 1e-3)
    assert sum((batch.lengths > 1).sum() for batch in batches) == 24  # no caption is encoded twice


@pytest.mark.parametrize("config", DECODERS.values(), ids=DECODERS)
def test_caption_loss_and_gradients_equal_open_clips(uneven, tmp_path, monkeypatch, config):
    from open_clip.task import CoCaTask

    monkeypatch.setitem(caption_loss._LOGITS_AT_ONCE, "cpu", 1 << 20)
    model = write_model(tmp_path / "model", config)
    net = open_clip.create_model(model, load_weights=False)
    for tensor in net.parameters():  # norms begin as the identity, which would hide a mistake in folding them
        tensor.data += 0.1 * torch.randn_like(tensor) * (tensor.ndim == 1)
    torch.save(net.state_dict(), tmp_path / "model/open_clip_pytorch_model.bin")
    run, batches, found = first_step(model, uneven, tmp_path, "--batch-size", 6, "--global-batch-size", 12)
    net, _, pixels = peers_inputs(model, uneven, batches)
    tokens = torch.cat([batch.tokens for batch in batches])
    losses, _ = CoCaTask(net, verbose=False).train()({"image": pixels, "text": tokens})
    losses["loss"].backward()
    assert found == pytest.approx(losses["loss"].item(), rel=1e-5)
    assert run.stepper.metrics["caption_loss"].item() == pytest.approx(losses["caption_loss_ce"].item(), rel=1e-5)
    theirs = {name: tensor.grad for name, tensor in net.named_parameters() if tensor.grad is not None}
    assert_close(gradients(run.stepper), theirs, 1e-3)


@pytest.mark.parametrize("config", [COCA, MAMMUT], ids=["coca", "mammut"])
def test_the_decoder_learns_each_caption_from_its_own_image(uneven, tmp_path, config):
    model = with_weights(write_model(tmp_path / "model", config))
    run, batches, _ = first_step(model, uneven, tmp_path, "--batch-size", 12, "--captions-per-image", 3)
    net, numbers, pixels = peers_inputs(model, uneven, batches)
    owners, texts = zip(*((at, text) for at, number in enumerate(numbers) for text in captions_of(number)), strict=True)
    tokens = open_clip.get_tokenizer(model)(list(texts))
    expected = F.cross_entropy(net(pixels[list(owners)], tokens)["logits"][:, :-1].mT, tokens[:, 1:], ignore_index=0)
    assert run.stepper.metrics["caption_loss"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("spread", ["--batch-size 2", "--fsdp"])
def test_ranks_change_nothing_and_it_resumes_exactly(train, uneven, tmp_path, spread):
    flags = "--captions-per-image 2 --global-batch-size 8 --optimizer sgd --lr 0.01 --loss siglip --checkpoint-every 1"
    job = {"model": write_model(tmp_path / "model", COCA), "data": uneven, "steps": 2}
    train(*flags.split(), **job, run="one")
    train(*flags.split(), "--nproc", 2, *spread.split(), **job, run="two")
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-4)
    one, two = ([line["grad_norm"] for line in metrics(tmp_path / run)] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    train(*flags.split(), "--resume-from", tmp_path / "one/checkpoints/step-000000001", **job, run="again")
    assert same_weights(tmp_path / "one", tmp_path / "again")


def test_the_export_writes_captions_in_open_clip(train, daliclip, pairs, tmp_path):
    rows = [
        {"image": str(pairs.parent / row["image"]), "caption": "a nice thing"}
        for row in metrics(pairs.parent, pairs.name)
    ]
    (tmp_path / "same.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train("--lr", 0.03, model=write_model(tmp_path / "model", COCA), data=tmp_path / "same.jsonl", steps=40)
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out")
    net, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path / 'out'}")
    ids = net.eval().generate(transform(picture(0))[None], generation_type="top_k", seq_len=8, min_seq_len=1)
    assert re.search("text>a nice thing <end", open_clip.decode(ids[0]))


def test_the_weight_of_the_caption_loss(train, uneven, tmp_path, monkeypatch):
    job = {"model": write_model(tmp_path / "model", COCA), "data": uneven}
    train("--caption-loss", 0.5, **job, steps=1)
    (line,) = metrics(tmp_path / "run")
    assert line["loss"] == pytest.approx(line["contrastive_loss"] + 0.5 * line["caption_loss"])
    train("--caption-loss", 0, "--checkpoint-every", 1, **job, steps=2, run="without")
    assert "caption_loss" not in metrics(tmp_path / "without")[0]

    def as_released(state, migrated=checkpoint.migrated):
        return migrated(state | {"config": state["config"] | {"caption_loss": None}})

    monkeypatch.setattr(checkpoint, "migrated", as_released)
    train("--resume-from", tmp_path / "without/checkpoints/step-000000001", **job, steps=2, run="earlier")
    assert same_weights(tmp_path / "without", tmp_path / "earlier")


def test_frozen_text_gives_each_captions_features(train, tiny_weights, uneven, tmp_path, monkeypatch):
    flags, job = ["--captions-per-image", 2, "--freeze", "text"], {"model": tiny_weights, "data": uneven, "steps": 2}
    train(*flags, **job)
    monkeypatch.setattr("trainer.jobs.frozen_towers._is_constant", lambda *_: False)
    train(*flags, **job, run="uncached")
    cached, plain = ([line["loss"] for line in metrics(tmp_path / run)] for run in ("run", "uncached"))
    assert cached == pytest.approx(plain, rel=2e-3)


def test_what_cannot_work_is_refused(train, tmp_path):
    assert "no decoder" in train("--caption-loss", 1, expect=2).err
    write_tar(tmp_path / "a.tar", {"0.jpg": encode(picture(0)), "0.txt": b"alt", "0.json": b'{"long": "text"}'})
    for flags, said in (
        ("--captions-per-image 2", "one caption"),
        ("--caption-column txt:0.2,long", "every column a share"),
        ("--caption-column txt:0.2,lnog:0.8", "'lnog'"),
    ):
        assert said in train(*flags.split(), data=tmp_path / "a.tar", expect=2).err


def drawn(dataset, tokenizer, captions=1):
    plan = FeedPlan(
        dataset, ImageTransform(32), 2000, Order([len(dataset)], 0, 2000), [range(2000)], layout=Layout(captions)
    )
    batch = Feed(plan).batch(0)
    return Counter(
        tokenizer.decode(ids[1 : length - 1]).strip()
        for ids, length in zip(batch.tokens.tolist(), batch.lengths.tolist(), strict=True)
    )


@pytest.mark.parametrize("form", ["shard", "table", "packed"])
def test_columns_are_drawn_by_their_shares(daliclip, tokenizer, tmp_path, form):
    rows, image = [{"txt": "alt", "long": ["x", "y"], "spare": "z"}, {"spare": "only"}], encode(picture(0))
    members = {"0.jpg": image, "0.txt": b"alt", "0.json": b'{"long": ["x", "y"], "spare": "z"}'}
    write_tar(source := tmp_path / "a.tar", members | {"1.jpg": image, "1.json": json.dumps(rows[1]).encode()})
    options = SourceOptions(caption_column="txt:0.2,long:0.8,spare:0")
    if form == "table":
        (tmp_path / "0.jpg").write_bytes(image)
        (source := tmp_path / "a.jsonl").write_text(
            "".join(json.dumps(row | {"image": "0.jpg"}) + "\n" for row in rows)
        )
    elif form == "packed":
        daliclip("pack", source, "--caption-column", options.caption_column, "--output", tmp_path / "packed")
        source, options = tmp_path / "packed", None
    dataset = Dataset(source, tokenizer, options)
    assert drawn(dataset, tokenizer) == pytest.approx({"alt": 200, "x": 400, "y": 400, "only": 1000}, abs=50)
    assert drawn(dataset, tokenizer, 3) == {"alt": 1000, "x": 1000, "y": 1000, "only": 1000, "": 2000}


@given(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=9), st.integers(1, 7), st.integers(0, 99)
)
def test_captions_are_distinct_and_the_first_is_that_of_a_run_with_one(samples, wanted, seed):
    class Entry:
        def __init__(self, count, has_shares):
            self.caption_count, self.shares = count, lambda: list(range(1, count + 1)) * has_shares

    entries, keys = [Entry(*sample) for sample in samples], np.arange(len(samples), dtype=np.uint64) + np.uint64(seed)
    choices = choose_captions(entries, keys, wanted)
    assert (choices[0] == choose_captions(entries, keys)[0]).all()
    for (count, _), chosen in zip(samples, choices.T.tolist(), strict=True):
        assert len({*chosen[:count]} & {*range(count)}) == min(count, wanted) and {*chosen[count:]} <= {-1}
