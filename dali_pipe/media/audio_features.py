"""The part of the audio pipeline that runs in torch, on the device: filling short clips, and log-mel features."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.device import to_device
from dali_pipe.media.settings import AudioSettings


@functools.cache
def _filter_bank(transform: AudioSettings) -> np.ndarray:
    """Triangles on the HTK mel scale, not normalised: [frequencies, mel bins]."""
    low, high = np.log1p(np.array([transform.fmin, transform.fmax]) / 700)
    corners = 700 * np.expm1(np.linspace(low, high, transform.mel_bins + 2))
    hertz = np.linspace(0, transform.sample_rate // 2, transform.window_size // 2 + 1)
    bank = [np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(transform.mel_bins)]
    return np.stack(bank, axis=1).astype(np.float32)


def log_mel(transform: AudioSettings, sound: Tensor) -> Tensor:
    """Decibels [..., frames, mel bins], in float32 under any autocast."""
    with torch.autocast(sound.device.type, enabled=False):
        window = torch.hann_window(transform.window_size, device=sound.device)
        power = (
            torch.stft(sound, transform.window_size, transform.hop_size, window=window, return_complex=True)
            .abs()
            .square()
        )
        return 10 * (power.mT @ to_device(_filter_bank(transform), sound.device)).clamp_min(1e-10).log10()


def finish_clips(
    transform: AudioSettings, decoded: Tensor, lengths: np.ndarray, places: np.ndarray
) -> dict[str, Tensor]:
    device, size = decoded.device, transform.clip_samples
    heard = np.minimum(lengths, size)
    filled = {"pad": heard, "repeatpad": size // heard * heard, "repeat": heard * 0 + size}[transform.audio_fill]
    media = {"waveform": decoded[:, :size], "filled": to_device(filled, device)}
    if (filled > heard).any():
        time = torch.arange(size, device=device)
        media["waveform"] = decoded.gather(1, time % to_device(heard, device)[:, None]) * (
            time < media["filled"][:, None]
        )
    longer = lengths > size
    if transform.fusion:
        longer = lengths // transform.hop_size > size // transform.hop_size
        media["mel_fusion"] = log_mel(transform, media["waveform"])[:, None].repeat(1, 4, 1, 1)
        for row in np.flatnonzero(lengths > size):
            media["mel_fusion"][row] = _fuse(
                log_mel(transform, decoded[row, : lengths[row]]), size // transform.hop_size + 1, places[row]
            )
    return media | {"longer": to_device(longer, device)}


def _fuse(mel: Tensor, frames: int, places: np.ndarray) -> Tensor:
    """The whole clip shrunk to the model's length, and three windows of it."""
    shrunk = F.interpolate(mel[None, None], (frames, mel.shape[1]), mode="bilinear")[0, 0]
    starts = (places * (len(mel) - frames)).astype(int)
    return torch.stack([shrunk, *(mel[start : start + frames] for start in starts)])
