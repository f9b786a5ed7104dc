import dataclasses

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from dali_pipe import Dataset, ImageTransform, Loader
from dali_pipe.feed.packing import RowPacker
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import packing_to_device
from tests.samples import TINY_MODEL, metrics, write_model
from tests.trainer.reference import assert_close, gradients, make_stepper
from trainer.data.synthetic import caption_lengths, synthetic_batch
from trainer.engine.compiling import compiler
from trainer.models.registry import resolve_model
from trainer.optim.schedules import Schedule
from trainer.runtime.ranks import Ranks
from trainer.settings.config import ModelSettings, OptimizerSettings


@given(st.lists(st.integers(1, 77), min_size=1, max_size=60), st.sampled_from([None, 80]))
def test_packing_keeps_each_caption_whole_in_one_row(lengths, width):
    packing = RowPacker(width)(np.array(lengths))
    for caption, length in enumerate(lengths):
        rows, columns = np.nonzero(packing.captions == caption)
        assert len(set(rows)) == 1 and packing.positions[rows, columns].tolist() == list(range(length))
        assert packing.ends[caption] == rows[0] * packing.captions.shape[1] + columns[-1]


def test_packing_wastes_little():
    lengths = caption_lengths(np.arange(512), 77)
    assert 19 < lengths.mean() < 22 and lengths.max() == 77
    assert (RowPacker(80)(lengths).captions[:, 0] >= 0).sum() * 80 < 1.02 * lengths.sum()


def test_the_number_of_rows_settles_on_the_first_batch_and_only_grows():
    packer, batches = RowPacker(80, only_grows=True), caption_lengths(np.arange(512 * 300), 77).reshape(300, 512)
    (rows,) = {len(packer(lengths).captions) for lengths in batches}
    assert rows * 80 < 1.25 * batches.sum(1).mean()
    assert [len(packer(lengths).captions) for lengths in (np.full(512, 39), batches[0])] == [256, 256]
    assert len(RowPacker(80, only_grows=True)(batches[1], least_rows=rows).captions) == rows


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-16-quickgelu", "ViT-L-14", "ViT-H-14"])
def test_plain_models_get_our_towers_with_open_clips_keys(name):
    with torch.device("meta"):
        ours, theirs = (
            resolve_model(ModelSettings(model=name)).build(),
            open_clip.CLIP(**open_clip.get_model_config(name)),
        )
    assert ours.media.savings and ours.text.savings
    assert {k: v.shape for k, v in ours.weights().items()} == {k: v.shape for k, v in theirs.state_dict().items()}


def test_initial_weights_are_distributed_as_open_clips(tmp_path):
    wide = {name: TINY_MODEL[name] | {"width": 128} for name in ("vision_cfg", "text_cfg")}
    model = write_model(tmp_path, TINY_MODEL | wide)
    torch.manual_seed(0)
    ours = resolve_model(ModelSettings(model=model)).build().weights()
    for name, theirs in open_clip.create_model(model).state_dict().items():
        assert ours[name].norm().item() == pytest.approx(
            theirs.norm().item(), rel=0.25 if theirs.ndim == 1 else 0.06
        ), name


def made_up_batch(tokenizer, lengths):
    images = torch.randn(len(lengths), 32, 32, 3, generator=torch.Generator().manual_seed(0)).permute(0, 3, 1, 2)
    return synthetic_batch(
        images, TokenCodec(tokenizer), np.arange(len(lengths)), np.array(lengths), torch.device("cpu")
    )


def test_counted_flops_are_those_really_done(tmp_path, tokenizer):
    wide = {name: TINY_MODEL[name] | {"width": 256} for name in ("vision_cfg", "text_cfg")}
    stepper, batch = make_stepper(write_model(tmp_path, TINY_MODEL | wide), Ranks()), made_up_batch(tokenizer, [20] * 8)
    with FlopCounterMode(display=False) as counter:
        stepper.backward([batch], 1)
    assert stepper.task.flops(stepper.task.encoder.spec).of(batch) == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_compiled_towers_agree_and_do_not_recompile_for_other_numbers_of_rows(tiny_model, tokenizer):
    torch.compiler.reset()
    counters.clear()
    compiled, eager = (make_stepper(tiny_model, Ranks(), compile=choice) for choice in (True, False))
    growing = RowPacker(80, only_grows=True)  # as on a GPU, where many rows stay empty
    for longest in (5, 30, 77, 50):
        batch = made_up_batch(tokenizer, np.linspace(3, longest, 24).astype(int))
        packed = dataclasses.replace(batch, packing=packing_to_device(growing(batch.lengths), torch.device("cpu")))
        for stepper, own in ((compiled, packed), (eager, batch)):
            stepper.state.optimizer.zero_grad()
            # Tracing is what decides recompiles, and generating C++ for it would add minutes.
            with torch.compiler.set_stance(force_backend="aot_eager"):
                stepper.backward([own], 1)
        assert_close(gradients(compiled), gradients(eager))
    assert counters["stats"]["unique_graphs"] == 3 and not counters["graph_break"]  # the towers, and the loss's two


def test_8_bit_pixels_are_normalised_as_the_loader_would(tmp_path, pairs, tokenizer):
    odd = {"mean": [0.2, 0.5, 0.7], "std": [0.5, 0.1, 0.3]}
    encoder = resolve_model(ModelSettings(model=write_model(tmp_path, TINY_MODEL, **odd))).build()
    floats, bytes_ = (
        next(
            iter(Loader(Dataset(pairs, tokenizer), 4, ImageTransform(32, **odd), device="cpu", normalize=choice))
        ).media
        for choice in (True, False)
    )
    assert bytes_.dtype == torch.uint8
    torch.testing.assert_close(encoder.normalise(bytes_), floats)


@pytest.mark.parametrize("patch_freq", [40, 10])
def test_a_short_clip_gets_open_clips_naflex_embedding(tmp_path, patch_freq):
    from open_clip.audio.naflex_audio import AudioNaFlexCfg, AudioNaFlexPatchify

    config = resolve_model(ModelSettings(model="CLAP-mini")).spec.config
    model = write_model(tmp_path, config | {"audio_cfg": config["audio_cfg"] | {"patch_freq": patch_freq}})
    ours, theirs = resolve_model(ModelSettings(model=model)).build().eval(), open_clip.create_model(model).eval()
    for name, tensor in ours.weights().items():  # sharp attention, so that positions matter
        tensor.data.mul_(8 if "qkv.weight" in name else 1)
    theirs.load_state_dict(ours.weights())
    sound = torch.randn(1, 3100, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.3, 0, 3100) ** 2
    patches = AudioNaFlexPatchify(AudioNaFlexCfg.from_clip_audio_cfg(theirs.audio.cfg))((sound, 8000))
    media = {"waveform": torch.nn.functional.pad(sound, (0, 4900)), "filled": torch.tensor([3100])}
    expected = theirs.encode_audio({name: value[None] for name, value in patches.items()}, normalize=False)
    assert (ours.encode_media(media) - expected).norm() < 0.01 * expected.norm()


OTHERS = {
    "resnet": {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}},
    "timm, siglip style": {
        "custom_text": True,
        "init_logit_bias": -10,
        "vision_cfg": {"image_size": 32, "timm_model_name": "test_convnext", "timm_pool": ""},
        "text_cfg": TINY_MODEL["text_cfg"] | {"no_causal_mask": True, "pool_type": "last"},
    },
    "coca": {
        "custom_text": True,
        "vision_cfg": TINY_MODEL["vision_cfg"]
        | {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True},
        "text_cfg": TINY_MODEL["text_cfg"] | {"context_length": 20, "embed_cls": True, "output_tokens": True},
        "multimodal_cfg": TINY_MODEL["text_cfg"] | {"context_length": 20, "layers": 1},
    },
}


@pytest.mark.parametrize("change", OTHERS.values(), ids=OTHERS)
def test_other_architectures_train_and_export(tmp_path, train, daliclip, change):
    train(
        "--lr", 1e-3, "--activation-checkpointing", model=write_model(tmp_path / "model", TINY_MODEL | change), steps=30
    )
    losses = [line["loss"] for line in metrics(tmp_path / "run")]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out")
    assert (
        "cannot hold"
        in daliclip("export", tmp_path / "run", "--format", "transformers", "--output", tmp_path / "no", expect=2).err
    )


def factors(**settings):
    schedule = Schedule(OptimizerSettings(**settings), 100)
    return [schedule.factor(step) for step in range(1, 101)]


def test_schedules_equal_torchs_and_open_clips():
    from open_clip_train.scheduler import const_lr_cooldown, cosine_lr

    def optimizer():
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)

    def walk(scheduler):
        return [(scheduler.get_last_lr()[0], scheduler.optimizer.step(), scheduler.step())[0] for _ in range(100)]

    schedulers = torch.optim.lr_scheduler
    assert factors() == pytest.approx(walk(schedulers.OneCycleLR(optimizer(), 1.0, total_steps=100, pct_start=0.1)))
    assert factors(schedule="restarts", warmup=0, restart_every=30) == pytest.approx(
        walk(schedulers.CosineAnnealingWarmRestarts(optimizer(), 30))
    )
    assert factors(schedule="linear", warmup=0) == pytest.approx(walk(schedulers.LinearLR(optimizer(), 1, 0, 100)))
    for warmup in (20, 0.2):
        assert factors(schedule="cosine", warmup=warmup) == pytest.approx(
            list(map(cosine_lr(optimizer(), 1.0, 20, 100), range(100)))
        )
    theirs = const_lr_cooldown(optimizer(), 1.0, 5, 100, 25)
    assert factors(schedule="constant", warmup=5, cooldown=0.25) == pytest.approx(list(map(theirs, range(100))))


@pytest.mark.parametrize("checked", [False, True])
def test_users_code_keeps_the_compilers_checks_and_nobody_its_mixed_reductions(checked):
    options = compiler(checked=checked).keywords["options"]
    assert options.get("size_asserts", True) == checked and options["triton.mix_order_reduction"] is False
