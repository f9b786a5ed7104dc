"""How images are cropped, resized and augmented: each sample's parameters."""

import io
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from dali_pipe.base.hashing import below, uniform
from dali_pipe.media.header_check import Bytes, check_image
from dali_pipe.media.settings import ImageSettings
from dali_pipe.media.transform import PART_PIXELS

_CROP_ATTEMPTS = 10
_SCALE_STEP, _GREATEST_SCALE = 1e-5, 100.0
_AREA, _RATIO, _TOP, _LEFT, _FLIP, _JITTER, _COLOUR, _GREY, _ANGLE = range(9)


@dataclass(frozen=True)
class ImageTransform(ImageSettings):
    """The defaults are open_clip's. Training takes a random crop; evaluation follows `resize_mode`."""

    has_image_headers: ClassVar[bool] = True

    def check(self, data: Bytes, distrust: bool = False) -> tuple[Bytes, int, int]:
        return check_image(data, self.max_pixels, distrust, self.pixel_range)

    def parameters(self, extents: np.ndarray, keys: np.ndarray | None) -> dict[str, np.ndarray]:
        if keys is None:
            return self._on_grid(extents) if self.max_patches else self._fit(extents)
        values = self._random_crop(extents, keys)
        if self.max_patches:
            values |= self._on_grid(values["crop_shape"])
        if self.flip:
            values["mirror"] = (uniform(keys, _FLIP) < self.flip).astype(np.int32)
        if self.color_jitter or self.grayscale:
            jittered = uniform(keys, _JITTER) < self.color_jitter_prob
            spread = np.array(self.color_jitter or (0, 0, 0, 0)) * jittered[:, None]
            change = (2 * uniform(keys[:, None], _COLOUR, np.arange(4)) - 1) * spread
            brightness, contrast, saturation = np.maximum(1 + change[:, :3], 0).T
            saturation = saturation * (uniform(keys, _GREY) >= self.grayscale)
            colour = {
                "brightness": brightness,
                "contrast": contrast,
                "saturation": saturation,
                "hue": 360 * change[:, 3],
            }
            values |= {name: value.astype(np.float32) for name, value in colour.items()}
        if self.rotate:
            values["angle"] = ((2 * uniform(keys, _ANGLE) - 1) * self.rotate).astype(np.float32)
        return values

    def define_graph(
        self, encoded: Any, on_gpu: bool, train: bool, hardware_share: float, normalize: bool = True
    ) -> Any:
        from dali_pipe.media.image_graph import define_image_graph

        return define_image_graph(self, encoded, on_gpu, train, hardware_share, normalize)

    def finish(self, decoded: Any, parameters: dict[str, np.ndarray]) -> Any:
        if self.max_patches:
            from dali_pipe.base.device import to_device

            grids = parameters["patch_shape"][:, ::2].astype(np.int64)
            return {"patches": decoded, "grids": to_device(grids, decoded.device)}
        return decoded.permute(0, 3, 1, 2)

    def good_file(self) -> bytes:
        encoded = io.BytesIO()
        Image.radial_gradient("L").convert("RGB").resize((64, 48)).save(encoded, "JPEG")
        return encoded.getvalue()

    def decoded_sizes(self, extents: np.ndarray) -> np.ndarray:
        return extents.prod(axis=1)

    def sample_bytes(self, normalize: bool) -> int:
        return 3 * self._pixels * (4 if normalize else 1)

    def working_bytes(self, batch_size: int) -> int:
        whole = min(batch_size * self.max_pixels, max(PART_PIXELS, self.max_pixels))
        resized = batch_size * self._pixels
        # For each pixel, the file (3 bytes at worst) or nvJPEG's coefficients (6), the image (3) and its crop (3).
        # Then floats between resizing's two passes, and an 8-bit image before and after an augmentation.
        return 12 * whole + 12 * math.isqrt(whole * resized) + 6 * resized

    @property
    def _pixels(self) -> int:
        return self.max_patches * self.patch_size**2 if self.max_patches else math.prod(self.shape)

    def grids(self, extents: np.ndarray) -> np.ndarray:
        """The rows and columns of patches at the greatest scale that fits, found as timm and Transformers find it."""

        def at(scales: np.ndarray) -> np.ndarray:
            return np.ceil(extents * scales / self.patch_size).clip(1).astype(np.int64)

        low, high = (np.full((len(extents), 1), end) for end in (_SCALE_STEP / 10, _GREATEST_SCALE))
        while (high - low).max() >= _SCALE_STEP:
            fits = at(middle := (low + high) / 2).prod(1, keepdims=True) <= self.max_patches
            low, high = np.where(fits, middle, low), np.where(fits, high, middle)
        return at(low)

    def _on_grid(self, extents: np.ndarray) -> dict[str, np.ndarray]:
        grids, patch = self.grids(extents), self.patch_size
        shapes = np.insert(grids, [1, 2], [patch, 3 * patch], axis=1)
        return {"size": (grids * patch).astype(np.float32), "patch_shape": shapes.astype(np.int32)}

    def _random_crop(self, extents: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
        """The distribution of torchvision's RandomResizedCrop, with all attempts drawn at once."""
        attempts = np.arange(_CROP_ATTEMPTS)
        (smallest, largest), (narrowest, widest) = self.crop_scale, self.crop_ratio
        area = extents.prod(axis=1)[:, None] * (
            smallest + (largest - smallest) * uniform(keys[:, None], _AREA, attempts)
        )
        ratio = narrowest * (widest / narrowest) ** uniform(keys[:, None], _RATIO, attempts)
        if self.max_patches:  # the range is then about the image's own ratio
            ratio = ratio * extents[:, 1:] / extents[:, :1]
        shapes = np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=2))).astype(np.int64)
        fits = ((shapes > 0) & (shapes <= extents[:, None])).all(axis=2)
        any_fits = fits.any(axis=1)[:, None]
        central = np.minimum(extents, np.rint(extents[:, ::-1] * [1 / narrowest, widest]).clip(1)).astype(np.int64)
        central = extents if self.max_patches else central
        shape = np.where(any_fits, shapes[np.arange(len(keys)), fits.argmax(axis=1)], central)
        start = np.where(any_fits, below(extents - shape + 1, keys[:, None], [_TOP, _LEFT]), (extents - shape) // 2)
        return {"crop_start": start.astype(np.int32), "crop_shape": shape.astype(np.int32)}

    def _fit(self, extents: np.ndarray) -> dict[str, np.ndarray]:
        """open_clip's resize and centre crop as one region to resample, so that a thin image cannot blow up."""
        target = np.array(self.shape)
        ratios = extents / target
        if self.resize_mode == "squash":
            resized = np.broadcast_to(target, extents.shape)
        elif self.resize_mode == "longest":
            resized = np.rint(extents / ratios.max(axis=1, keepdims=True)).clip(1)
        elif target[0] == target[1]:
            resized = extents * target // extents.min(axis=1, keepdims=True)
        else:
            resized = np.rint(extents / ratios.min(axis=1, keepdims=True))
        size = np.minimum(resized, target)
        start = np.rint((resized - size) / 2)
        region = {"roi_start": start * extents / resized, "roi_end": (start + size) * extents / resized, "size": size}
        return {name: value.astype(np.float32) for name, value in region.items()}
