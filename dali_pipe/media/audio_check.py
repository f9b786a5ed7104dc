"""Deciding from a clip's header whether DALI can take it as it is. Everything else is decoded by soundfile."""

import io
import struct
from typing import TYPE_CHECKING

import numpy as np

from dali_pipe.base.errors import Unusable
from dali_pipe.media.header_check import Bytes

if TYPE_CHECKING:  # it needs libsndfile, which a job on images can do without
    import soundfile

_FOR_DALI = {
    "WAV": ("PCM_16", "PCM_24", "PCM_32", "PCM_U8"),
    "FLAC": ("PCM_16", "PCM_24", "PCM_S8"),
    "OGG": ("VORBIS",),
}
_UNKNOWN_LENGTH = 1 << 62
_LOUDEST = 2.0**31  # floats may keep the scale of integers. Far above that, the spectrum overflows


def looks_like_audio(data: Bytes) -> bool:
    head = bytes(data[:12])
    is_mp3 = head.startswith(b"ID3") or (len(head) > 1 and head[0] == 0xFF and head[1] & 0xE0 == 0xE0)
    return is_mp3 or head.startswith((b"fLaC", b"OggS")) or head[8:] in (b"WAVE", b"M4A ")


def _open(data: Bytes, max_samples: int) -> "soundfile.SoundFile":
    import soundfile

    if not len(data):
        raise Unusable("empty file")
    if data[4:8] == b"ftyp":
        raise Unusable("M4A and AAC are not supported: convert it to FLAC")
    try:
        clip = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.SoundFileError as error:
        raise Unusable("damaged or cut short" if looks_like_audio(data) else "not audio") from error
    if not 0 < clip.frames < _UNKNOWN_LENGTH or _is_cut_wav(data):
        raise Unusable("damaged or cut short")
    if clip.frames * clip.channels > max_samples:
        raise Unusable(f"too many samples: {clip.frames * clip.channels:,} is over the limit of {max_samples:,}")
    return clip


def _is_cut_wav(data: Bytes) -> bool:
    # Programs that stream their output cannot know the size, and write a huge one.
    return data[:4] == b"RIFF" and len(data) + 16 < struct.unpack_from("<I", data, 4)[0] < 0x7FFF0000


def decode_with_soundfile(data: Bytes, max_samples: int) -> tuple[np.ndarray, int]:
    """The mean of the channels, and the sample rate."""
    import soundfile

    with _open(data, max_samples) as clip:
        try:
            sound = clip.read(dtype="float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise Unusable(f"damaged or cut short: {error}") from error
        if not len(sound) or not np.abs(sound).max() <= _LOUDEST:
            raise Unusable("damaged or cut short")
        return sound.mean(axis=1), clip.samplerate


def check_audio(data: Bytes, max_samples: int, distrust: bool = False) -> tuple[Bytes, int, int]:
    """Bytes that DALI decodes, with their frame count and sample rate."""
    import soundfile

    with _open(data, max_samples) as clip:
        if not distrust and clip.subtype in _FOR_DALI.get(clip.format, ()):
            return data, clip.frames, clip.samplerate
    sound, rate = decode_with_soundfile(data, max_samples)
    encoded = io.BytesIO()
    soundfile.write(encoded, sound, rate, "FLOAT", format="WAV")
    return encoded.getvalue(), len(sound), rate
