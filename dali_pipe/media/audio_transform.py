"""How clips are brought to one rate and length: each sample's parameters, and the DALI graph."""

import io
import wave
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dali_pipe.base.errors import Unusable
from dali_pipe.base.hashing import below, uniform
from dali_pipe.media.header_check import MAX_PIXELS, Bytes
from dali_pipe.media.settings import AudioSettings

_WINDOW, _FUSION = range(2)
_FUSED_WINDOWS = 6  # the longest clip that the memory estimate allows for with fusion: a minute, for CLAP


@dataclass(frozen=True, kw_only=True)
class AudioTransform(AudioSettings):
    """The defaults are CLAP's. Training takes a seeded window of a long clip, and evaluation its beginning.

    A batch's media is a dict: `waveform` [batch, clip_samples], `filled` (how much of that is not padding), `longer`,
    and with `fusion` also `mel_fusion` [batch, 4, frames, mel_bins].
    """

    has_image_headers: ClassVar[bool] = False

    def check(self, data: Bytes, distrust: bool = False) -> tuple[Bytes, int, int]:
        from dali_pipe.media.audio_check import check_audio  # image runs should not have to load libsndfile

        data, frames, rate = check_audio(data, self.max_pixels, distrust)
        # A damaged header can claim one sample a second, which resampling would turn into gigabytes.
        if frames * self.sample_rate // rate > max(self.max_pixels, MAX_PIXELS):
            raise Unusable(f"too many samples: {frames:,} at {rate:,} Hz last {frames / rate:,.0f} seconds")
        return data, frames, rate

    def parameters(self, extents: np.ndarray, keys: np.ndarray | None) -> dict[str, np.ndarray]:
        """Names that start with an underscore are for `finish`, and not for the graph."""
        frames, rates = extents.T
        lengths = -(-frames * self.sample_rate // rates)
        spare = np.maximum(lengths - self.clip_samples, 0)
        starts = spare * 0 if keys is None or self.fusion else below(spare + 1, keys, _WINDOW)
        # Fusion looks at the whole of every clip.
        width = np.full(len(lengths), self.clip_samples + self.fusion * spare.max())
        # Where fusion's three windows start, as shares of the possible starts: one in each third.
        thirds = np.arange(3)
        places = (
            np.tile(thirds / 2, (len(lengths), 1))
            if keys is None
            else (thirds + uniform(keys[:, None], _FUSION, thirds)) / 3
        )
        window = {"start": starts[:, None].astype(np.int32), "shape": width[:, None].astype(np.int32)}
        return window | {"_lengths": lengths, "_places": places}

    def define_graph(
        self, encoded: Any, on_gpu: bool, train: bool, hardware_share: float, normalize: bool = True
    ) -> Any:
        from nvidia.dali import fn, types

        # DALI decodes sound only on the CPU. Cutting it there too keeps the copy to the device small.
        sound, _ = fn.decoders.audio(encoded, downmix=True, dtype=types.FLOAT, sample_rate=self.sample_rate)
        window = {name: fn.external_source(name=name) for name in ("start", "shape")}
        return fn.slice(sound, axes=[0], out_of_bounds_policy="pad", **window)

    def finish(self, decoded: Any, parameters: dict[str, np.ndarray]) -> Any:
        from dali_pipe.media.audio_features import finish_clips

        return finish_clips(self, decoded, parameters["_lengths"], parameters["_places"])

    def good_file(self) -> bytes:
        encoded = io.BytesIO()
        with wave.open(encoded, "wb") as clip:
            clip.setparams((1, 2, self.sample_rate, 0, "NONE", ""))
            clip.writeframes(bytes(2 * self.window_size))
        return encoded.getvalue()

    def decoded_sizes(self, extents: np.ndarray) -> np.ndarray:
        frames, rates = extents.T
        return frames * self.sample_rate // rates

    def sample_bytes(self, normalize: bool) -> int:
        mels = 4 * (self.clip_samples // self.hop_size + 1) * self.mel_bins
        return 4 * (self.clip_samples * _FUSED_WINDOWS + mels if self.fusion else self.clip_samples)

    def working_bytes(self, batch_size: int) -> int:
        # Filling takes an int64 index, a mask and two copies; the spectrum is complex, then its size and its power.
        spectrum = 16 * (self.clip_samples // self.hop_size + 1) * (self.window_size // 2 + 1)
        return batch_size * (17 * self.clip_samples + self.fusion * spectrum)
