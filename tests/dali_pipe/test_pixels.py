from dataclasses import replace

import numpy as np
import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision.transforms import RandomResizedCrop

pytest.importorskip("nvidia.dali")

from dali_pipe import Dataset, ImageTransform, Loader
from dali_pipe.base.errors import Unusable
from dali_pipe.base.hashing import digest, mix
from dali_pipe.loading.decoder import define_pipeline
from dali_pipe.media import image_graph
from dali_pipe.media.header_check import check_image
from tests.samples import encode, picture, write_shard

RAW = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EVERYTHING = ImageTransform(32, flip=0.5, color_jitter=(0.4, 0.4, 0.4, 0.1), grayscale=0.2, rotate=15)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize(("size", "interpolation"), [(64, "bicubic"), (224, "bicubic"), ((48, 80), "bilinear")])
def test_evaluation_matches_open_clip(tmp_path, tokenizer, device, mode, size, interpolation):
    texture = np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)
    images = [
        Image.fromarray(texture).resize(shape, 3)
        for shape in [(256, 256), (500, 333), (131, 407), (40, 33), (301, 300)]
    ]
    dataset = Dataset(write_shard(tmp_path / "0.tar", [encode(image, "PNG") for image in images]), tokenizer)
    options = {"resize_mode": mode, "interpolation": interpolation, "fill_color": 114}
    (batch,) = Loader(dataset, 8, ImageTransform(size, **options), train=False, device=device)
    theirs = torch.stack([open_clip.image_transform(size, False, **options)(image) for image in images])
    grey_levels = (batch.media.cpu() - theirs).abs().mean((1, 2, 3)) * 0.27 * 255
    assert grey_levels.max() < 1.0


def expected_pixels(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode == "I;16":
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency", -1), 255, values / 257)
        return Image.fromarray(grey.round().astype(np.uint8)).convert("RGB")
    rgba = np.asarray(image.convert("RGBA"), float)
    return Image.fromarray((rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]).round().astype(np.uint8))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("train", [True, False])
def test_unusual_encodings_give_the_right_pixels(shared, tokenizer, train, device):
    folder = shared / "data/images"
    files = [path for path in folder.glob("*/*") if path.suffix not in ("", ".original")]
    whole = ImageTransform(32, **RAW, resize_mode="squash", crop_scale=(1, 1), crop_ratio=(1e-3, 1e3))
    loader = Loader(Dataset(folder, tokenizer), len(files), whole, train=train, describe=True, device=device)
    batch = next(iter(loader))
    assert not batch.bad and sorted(folder / info.key for info in batch.info) == sorted(files)
    crops = loader.plan.transform.parameters
    for slot, (pixels, info) in enumerate(zip(batch.media.cpu(), batch.info, strict=True)):
        expected = expected_pixels(folder / info.key)
        if train:
            drawn = crops(np.array([expected.size[::-1]]), mix(0, 101, [slot]))
            (top, left), (height, width) = drawn["crop_start"][0], drawn["crop_shape"][0]
            expected = expected.crop((left, top, left + width, top + height))
        assert np.abs(pixels.permute(1, 2, 0).numpy() - expected.resize((32, 32), 3)).mean() < 1.5, info.key


def test_crops_follow_torchvisions_distribution():
    transform = ImageTransform(crop_scale=(0.3, 1.0))
    torch.manual_seed(0)
    for height, width in ((200, 300), (20, 400)):
        drawn = transform.parameters(np.tile([height, width], (3000, 1)), mix(np.arange(3000)))
        ours = np.hstack([drawn["crop_start"], drawn["crop_shape"]])
        image = torch.empty(1, height, width)
        theirs = np.array([RandomResizedCrop.get_params(image, [0.3, 1.0], [3 / 4, 4 / 3]) for _ in range(3000)])
        assert np.allclose(ours.mean(0), theirs.mean(0), atol=3) and np.allclose(ours.std(0), theirs.std(0), atol=3)


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_crops_stay_inside_the_image(height, width):
    drawn = ImageTransform(crop_scale=(0.08, 1)).parameters(np.tile([height, width], (20, 1)), mix(np.arange(20)))
    assert (drawn["crop_start"] >= 0).all() and (drawn["crop_shape"] > 0).all()
    assert (drawn["crop_start"] + drawn["crop_shape"] <= [height, width]).all()


def test_version_1_crops_never_change():
    drawn = EVERYTHING.parameters(np.tile([200, 220], (50, 1)), mix(np.arange(50)))
    assert (
        digest({name: values.astype(float).round(3).tolist() for name, values in drawn.items()})
        == "9144085daa312d5b9df1132d"
    )


def test_each_augmentation_does_its_job(tmp_path, tokenizer):
    dataset = Dataset(write_shard(tmp_path / "0.tar", [encode(picture(1, (32, 32)), "PNG")]), tokenizer)

    def pixels(**options):
        transform = ImageTransform(32, **RAW, crop_scale=(1, 1), crop_ratio=(1, 1), **options)
        return next(iter(Loader(dataset, 64, transform, device="cpu"))).media

    original = torch.tensor(np.array(picture(1, (32, 32)))).permute(2, 0, 1).float()
    flipped = [torch.allclose(image, original.flip(2), atol=0.1) for image in pixels(flip=0.5)]
    assert 20 < sum(flipped) < 44
    assert (pixels(grayscale=1) - torch.tensor(np.array(picture(1, (32, 32)).convert("L")))).abs().max() <= 1.5
    gains = pixels(color_jitter=(0.2, 0, 0, 0), color_jitter_prob=1).mean((1, 2, 3)) / original.mean()
    assert 0.79 < gains.min() < 0.85 and 1.1 < gains.max() < 1.21
    turned = pixels(rotate=45)
    assert (turned[:, :, 0, 0] == 0).float().mean() > 0.7 and (turned[:, 1, 16, 16] > 0).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("transform", "train"),
    [
        (EVERYTHING, True),
        (ImageTransform(32), False),
        (ImageTransform(32, resize_mode="longest", fill_color=114), False),
    ],
)
def test_8_bit_pixels_are_the_same_picture(pairs, tokenizer, transform, train, device):
    floats, small = (
        next(iter(Loader(Dataset(pairs, tokenizer), 16, transform, train=train, device=device, **options))).media.cpu()
        for options in ({}, {"normalize": False})
    )
    assert (floats.dtype, small.dtype) == (torch.float32, torch.uint8)
    assert small.is_contiguous(memory_format=torch.channels_last)
    mean, std = (torch.tensor(values)[:, None, None] for values in (transform.mean, transform.std))
    torch.testing.assert_close((small / 255 - mean) / std, floats, atol=1e-5, rtol=0)


def test_ready_made_floats_keep_a_data_set_normalised(tmp_path, pairs, tokenizer):
    arrays = {"images": np.full((4, 3, 8, 8), -0.5, "f4"), "tokens": tokenizer(["a"] * 4), "pair_ids": np.arange(4)}
    np.savez(tmp_path / "ready.npz", **arrays)
    dataset = Dataset([tmp_path / "ready.npz", pairs], tokenizer)
    asked, usual = (
        next(iter(Loader(dataset, 16, ImageTransform(8), weights=[1, 1], device="cpu", normalize=normalize))).media
        for normalize in (False, True)
    )
    assert asked.equal(usual) and 0 < (asked == -0.5).flatten(1).all(1).sum() < 16


def test_the_gpus_way_to_crop_gives_the_cpus_pixels(shared, tokenizer, monkeypatch):
    dataset, transform = Dataset(shared / "data/images", tokenizer), replace(EVERYTHING, crop_scale=(0.1, 1))
    usual = next(iter(Loader(dataset, 128, transform, device="cpu")))
    monkeypatch.setattr(image_graph, "crop_while_decoding", image_graph.crop_after_decoding)
    assert next(iter(Loader(dataset, 128, transform, device="cpu"))).media.equal(usual.media)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("transform", [EVERYTHING, ImageTransform(resize_mode="longest")])
def test_the_gpu_graph_is_well_formed(transform, train, normalize):
    pipeline = define_pipeline(transform, 8, train, torch.device("cuda", 0), 4, 0.5, normalize)
    assert [output.device for output in pipeline._graph_out] == ["gpu", "gpu"]
    pipeline._build_graph()
    operators = [type(instance._op).__name__ for instance in pipeline._ops]
    assert "Image" in operators and "ImageSlice" not in operators, "regions would be decoded on the CPU"


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]),
    st.integers(0, 700),
    st.binary(min_size=1, max_size=4),
    st.booleans(),
)
def test_screening_damaged_files_never_crashes(format, at, noise, cut):
    data = encode(picture(0), format)
    damaged = data[:at] if cut else data[:at] + noise + data[at + len(noise) :]
    try:
        _, height, width = check_image(damaged, 10**6)
        assert 0 < height * width <= 10**6
    except Unusable as reason:
        assert str(reason)
