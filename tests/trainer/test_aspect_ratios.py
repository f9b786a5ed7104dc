"""--max-patches, against timm, open_clip and Transformers."""

import json

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data.naflex_transforms import get_image_size_for_seq

import trainer
from dali_pipe import Dataset, ImageTransform, Loader
from tests.families import write_siglip2
from tests.samples import TINY_MODEL, metrics, same_weights, weights, with_weights, write_model
from tests.trainer.reference import assert_close, first_step, gradients
from tests.trainer.test_captions import COCA, MAMMUT

SIZES = [(90, 30), (40, 40), (33, 70), (200, 150), (64, 9), (48, 36)]
TOWER = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "pos_embed_grid_size": [4, 4]}
VISION = {"image_size": 32, "timm_model_name": "naflexvit_base_patch16_gap", "timm_model_kwargs": TOWER}
TOKENS = VISION | {"output_tokens": True, "timm_proj": "linear"}
NAFLEX = TINY_MODEL | {"custom_text": True, "vision_cfg": VISION}
MODELS = {
    "mean": NAFLEX,
    "siglip": NAFLEX
    | {"vision_cfg": VISION | {"timm_model_name": "naflexvit_base_patch16_siglip", "timm_pool": "map"}},
    "coca": COCA | {"vision_cfg": TOKENS | {"attentional_pool": "parallel", "attn_pooler_heads": 2}},
    "mammut": MAMMUT | {"vision_cfg": TOKENS},
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for at, size in enumerate(SIZES):
        Image.fromarray(chance.integers(0, 256, (3, 3, 3), np.uint8)).resize(size).save(folder / f"{at}.png")
    rows = ({"image": f"{at}.png", "caption": "red " * at + "tile"} for at in range(len(SIZES)))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def pictures(photos):
    return [Image.open(photos.parent / f"{at}.png") for at in range(len(SIZES))]


@given(st.lists(st.tuples(st.integers(4, 9000), st.integers(4, 9000)), min_size=1, max_size=5), st.integers(1, 576))
def test_grids_are_timms(extents, most):
    grids = ImageTransform(max_patches=most, patch_size=16).grids(np.array(extents))
    assert (16 * grids).tolist() == [list(get_image_size_for_seq(of, 16, most)[1]) for of in extents]


def test_augmented_images_keep_their_shapes(photos, tokenizer):
    transform = ImageTransform(max_patches=100, patch_size=4, flip=0.5, rotate=5, grayscale=0.5)
    batch = next(iter(Loader(Dataset(photos, tokenizer), 60, transform, device="cpu")))
    ratios = (batch.media["grids"][:, 1] / batch.media["grids"][:, 0]).numpy()
    assert ratios == pytest.approx(np.divide(*np.array(SIZES)[batch.samples].T), rel=0.35)


@pytest.mark.parametrize("config", MODELS.values(), ids=MODELS)
def test_loss_and_gradients_equal_open_clips(photos, tmp_path, config):
    from open_clip.task import CLIPTask, CoCaTask

    net = open_clip.create_model(model := write_model(tmp_path / "model", config), load_weights=False)
    for name, tensor in net.named_parameters():  # or the blocks would have no say
        tensor.data += "gamma" in name
    torch.save(net.state_dict(), tmp_path / "model/open_clip_pytorch_model.bin")
    run, (batch,), found = first_step(model, photos, tmp_path, "--batch-size", 6, "--max-patches", 20)
    image = run.task.encoder.media.native_input(run.task.encoder.normalise(batch.media))
    net.output_dict = True
    task = (CoCaTask if "multimodal_cfg" in config else CLIPTask)(net, verbose=False).train()
    (loss := task({"image": image, "text": batch.tokens})[0]["loss"]).backward()
    assert found == pytest.approx(loss.item(), rel=1e-5) and len(image["patch_valid"].sum(1).unique()) > 2
    theirs = {name: tensor.grad for name, tensor in net.named_parameters() if tensor.grad is not None}
    assert_close(gradients(run.stepper), theirs, 1e-3)


def test_siglip2s_gradients_equal_transformers(photos, tmp_path):
    run, (batch,), found = first_step(write_siglip2(tmp_path / "model"), photos, tmp_path, "--batch-size", 6)
    net, encoder = transformers.AutoModel.from_pretrained(tmp_path / "model"), run.task.encoder
    (
        loss := net(batch.tokens, **encoder.media.native_input(encoder.normalise(batch.media)), return_loss=True).loss
    ).backward()
    assert found == pytest.approx(loss.item(), rel=1e-5)
    assert_close(gradients(run.stepper), {name: tensor.grad for name, tensor in net.named_parameters()}, 1e-3)


def in_open_clip(folder, images):
    net, _, factory = open_clip.create_model_and_transforms(
        f"local-dir:{folder}", aug_cfg={"naflex": True, "use_timm": True}
    )
    transform = factory(net.visual.image_seq_len, 8)
    return torch.cat(
        [net.eval().encode_image({name: of[None] for name, of in transform(image).items()}) for image in images]
    )


def in_transformers(folder, images):
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder).get_image_features(**inputs).pooler_output


@pytest.mark.parametrize("library", ["open_clip", "transformers"])
def test_embed_load_and_the_export_agree_with_the_library(train, daliclip, photos, tmp_path, library):
    folder, run, out = tmp_path / "model", tmp_path / "run", tmp_path / "out"
    model = write_siglip2(folder) if library == "transformers" else write_model(folder, MODELS["siglip"])
    flags = ["--max-patches", 30, "--batch-size", 6, "--early-image-size", 24, "--patch-dropout", 0.2]
    train(*flags, "--val-data", photos, model=model, data=photos, steps=3)
    daliclip("export", run, "--format", library, "--output", out)
    theirs = F.normalize((in_open_clip if library == "open_clip" else in_transformers)(out, pictures(photos)), dim=-1)
    daliclip("embed", "--model", out, "--data", photos, "--output", tmp_path / "e.npz")
    for ours in (trainer.load(run).encode_image(pictures(photos)), torch.tensor(np.load(tmp_path / "e.npz")["image"])):
        assert (ours.float() - theirs).abs().max() < 0.02
    if library == "transformers":
        sentences = pytest.importorskip("sentence_transformers").SentenceTransformer(str(out))
        torch.testing.assert_close(sentences.encode(pictures(photos), convert_to_tensor=True), theirs)
    assert "only squares" in daliclip("export", run, "--format", "onnx", "--output", tmp_path / "no", expect=2).err
    daliclip("inspect", photos, "--model", out, "--sheet", tmp_path / "sheet.png")


def test_ranks_change_nothing_and_it_resumes_exactly(train, photos, tmp_path):
    flags = "--max-patches 12 --global-batch-size 4 --optimizer sgd --lr 0.01 --checkpoint-every 1".split()
    job = {"model": with_weights(write_model(tmp_path / "model", NAFLEX)), "data": photos, "steps": 2}
    train(*flags, **job, run="one")
    train(*flags, "--nproc", 2, "--batch-size", 1, **job, run="two")
    one, two = ([line["grad_norm"] for line in metrics(tmp_path / run)] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), 1e-3)
    fork = ["--resume-from", tmp_path / "one/checkpoints/step-000000001"]
    train(*flags, *fork, **job, run="again")
    train(*flags, *fork, "--max-patches", 30, **job, run="larger")
    assert same_weights(tmp_path / "one", tmp_path / "again") and not same_weights(
        tmp_path / "one", tmp_path / "larger"
    )


def test_what_cannot_work_is_refused(train, tmp_path):
    assert "only squares" in train("--max-patches", 16, expect=2).err
    model = write_model(tmp_path / "model", NAFLEX)
    assert "--max-patches sets" in train("--max-patches", 16, "--image-size", 64, model=model, expect=2).err
