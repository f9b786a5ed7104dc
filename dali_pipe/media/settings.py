"""The fields of the two transforms, which their graphs read too."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from dali_pipe.media.header_check import MAX_PIXELS, PixelRange

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class ImageSettings:
    size: int | tuple[int, int] = 224
    _: KW_ONLY
    mean: tuple[float, ...] = CLIP_MEAN
    std: tuple[float, ...] = CLIP_STD
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    resize_mode: Literal["shortest", "longest", "squash"] = "shortest"
    fill_color: int = 0
    crop_scale: tuple[float, ...] = (0.9, 1.0)
    crop_ratio: tuple[float, ...] = (3 / 4, 4 / 3)
    flip: float = 0.0
    color_jitter: tuple[float, ...] = ()  # brightness, contrast, saturation, hue
    color_jitter_prob: float = 0.8
    grayscale: float = 0.0
    rotate: float = 0.0
    max_pixels: int = MAX_PIXELS
    pixel_range: PixelRange = ()
    # With these, each image keeps its aspect ratio, and comes as patches. `size` and `resize_mode` then do not apply.
    max_patches: int | None = None
    patch_size: int = 16

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else (self.size[0], self.size[1])


@dataclass(frozen=True, kw_only=True)
class AudioSettings:
    sample_rate: int = 48_000
    clip_samples: int = 480_000
    audio_fill: Literal["pad", "repeatpad", "repeat"] = "repeatpad"
    fusion: bool = False
    window_size: int = 1024
    hop_size: int = 480
    mel_bins: int = 64
    fmin: float = 50
    fmax: float = 14_000
    max_pixels: int = MAX_PIXELS  # here: samples in all channels
