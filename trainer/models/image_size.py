"""Refusing an image that is too small for a model's tower."""

import contextlib
from typing import Any

import torch

from dali_pipe.base.errors import InputError
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec

_FITS_EVERY_TOWER = 128


def _sides(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def smaller_than_patch(spec: ModelSpec) -> str | None:
    """The complaint, if there is one."""
    if spec.modality != "image" or not (patch := spec.library.patch_size(spec)):
        return None
    size = spec.preprocess["size"]
    if all(side >= least for side, least in zip(_sides(size), _sides(patch), strict=True)):
        return None
    return f"an image of {size} pixels is smaller than this model's patch of {patch}. Raise --image-size."


def set_image_size(spec: ModelSpec, size: int | None, max_patches: int | None) -> None:
    """A family whose models can keep aspect ratios has `take_patches`."""
    if (size or max_patches) and spec.modality != "image":
        raise InputError(f"{'--image-size' if size else '--max-patches'} has no effect on an audio model")
    if max_patches and hasattr(spec.library, "take_patches"):
        spec.library.take_patches(spec, max_patches)
    if max_patches and not spec.preprocess.get("max_patches"):
        raise InputError(
            "--max-patches: this model takes only squares. NaFlex models keep aspect ratios, such as naflex_ViT-B-16 "
            "and Transformers' siglip2."
        )
    if size and spec.preprocess.get("max_patches"):
        raise InputError("--image-size has no effect: this model keeps aspect ratios, and --max-patches sets its size")
    if size:
        spec.preprocess["size"] = size
        spec.library.resize(spec, size, None)


def check_patch_fits(spec: ModelSpec, flag: str = "--image-size") -> None:
    """Before the model is built."""
    if not getattr(spec.library, "PADS_PATCHES", False) and (complaint := smaller_than_patch(spec)):
        raise InputError(complaint.replace("--image-size", flag))


def check_image_passes(encoder: Encoder) -> None:
    """A timm tower does not say how far it downsamples, so a small image is tried."""
    spec = encoder.spec
    if not spec.config.get("vision_cfg", {}).get("timm_model_name") or spec.preprocess.get("max_patches"):
        return
    sides = _sides(spec.preprocess["size"])
    if min(sides) >= _FITS_EVERY_TOWER:
        return
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(encoder.train, encoder.training)
        try:
            encoder.eval().encode_media(torch.zeros(1, 3, *sides))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"an image of {spec.preprocess['size']} pixels is too small for this model's tower "
                f"({str(error).splitlines()[0]}). Raise --image-size."
            ) from error
