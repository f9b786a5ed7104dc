"""Running the training graph on made-up JPEGs, for `doctor`: its pixels, its speed, and who decoded them."""

import contextlib
import io
import os
import re
import tempfile
import time
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from dali_pipe import ImageTransform
from dali_pipe.loading.loader import hardware_decoder_share

_TRANSFORM = ImageTransform(crop_scale=(0.3, 1.0), flip=0.5)
_KINDS: list[dict[str, Any]] = [{"subsampling": kind} for kind in ["4:2:0"] * 5 + ["4:2:2", "4:4:4"]]
_KINDS += [{"progressive": True}]
_LOG_LEVEL = "DALI_NVIMGCODEC_LOG_LEVEL"
# At level 3, nvImageCodec names the decoder of each sample. Nothing else tells of a fall-back.
_ON_THE_CPU = re.compile(rb"(?:libjpeg_turbo|opencv_jpeg)_decoder process #(\d+)")
# The hardware decoder logs only its quota. It has taken the samples that no other decoder names.
_HARDWARE_QUOTA = re.compile(rb"nvjpeg_hw_decoder selecting max batch size to [1-9]")
_NOT_BY_HARDWARE = re.compile(rb"(?<!nvjpeg_hw)_decoder process #(\d+)")


class Trial(NamedTuple):
    pixels: np.ndarray  # in grey levels
    images_per_second: float
    decoded_on_cpu: int
    decoded_by_hardware: int


def count_decoders(log: bytes, count: int) -> tuple[int, int]:
    """How many of a batch's samples the CPU decoded, and how many the card's fixed decoder."""
    on_cpu, not_by_hardware = (len(set(pattern.findall(log))) for pattern in (_ON_THE_CPU, _NOT_BY_HARDWARE))
    return on_cpu, count - not_by_hardware if _HARDWARE_QUOTA.search(log) else 0


def try_training_graph(device: torch.device, threads: int, count: int) -> Trial:
    from dali_pipe.loading import decoder  # `doctor` must start where DALI is absent
    from dali_pipe.loading.pipelines import Inputs, Pipelines, Rejected

    jpegs = [_TRANSFORM.check(_jpeg(number)) for number in range(len(_KINDS))]
    inputs = Inputs.of_checked(_TRANSFORM, [jpegs[row % len(jpegs)] for row in range(count)], train=True)
    share = hardware_decoder_share(threads)

    def pipelines() -> Pipelines:
        return Pipelines(
            _TRANSFORM, True, lambda: decoder.define_pipeline(_TRANSFORM, count, True, device, threads, share, False)
        )

    try:
        with _decoder_log() as log:
            pixels = np.concatenate([media.as_cpu().as_array() for media, _ in pipelines().run(inputs)])
            log.seek(0)
            decoded_by = count_decoders(log.read(), count)
    except Rejected as rejected:
        raise RuntimeError(f"DALI failed on {len(rejected.rows)} of {count} good JPEGs") from rejected
    quiet, seconds = pipelines(), []
    for _ in range(3):  # the first builds the pipeline
        started = time.perf_counter()
        quiet.run(inputs)
        seconds.append(time.perf_counter() - started)
    return Trial(pixels.astype(np.float32), count / min(seconds), *decoded_by)


def _jpeg(number: int) -> bytes:
    """Its colours change within a few pixels, so that a wrong crop or upsampling shows."""
    coarse = np.random.default_rng(number).integers(0, 256, (47, 63, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(coarse).resize((500, 375), Image.Resampling.BICUBIC).save(encoded, "JPEG", **_KINDS[number])
    return encoded.getvalue()


@contextlib.contextmanager
def _decoder_log() -> Iterator[IO[bytes]]:
    """What the decoders that are built meanwhile write to the standard error."""
    level, stderr = os.environ.get(_LOG_LEVEL, "2"), os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.environ[_LOG_LEVEL] = "3"
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            os.environ[_LOG_LEVEL] = level
