import itertools
import json

import numpy as np
import pytest
import torch
from open_clip.audio.transform import AudioPreprocess

pytest.importorskip("nvidia.dali")
pytest.importorskip("soundfile")

from dali_pipe import AudioTransform, Dataset, Loader, SourceOptions
from dali_pipe.loading.decoder import define_pipeline
from tests.samples import encode_sound, tone, write_tar

MEL = {
    "sample_rate": 16_000,
    "clip_samples": 8000,
    "window_size": 256,
    "hop_size": 80,
    "mel_bins": 32,
    "fmin": 50,
    "fmax": 7000,
}


def open_clips(tmp_path, tokenizer, files):
    members = {
        f"{n}.{kind}": data
        for n, file in enumerate(files)
        for kind, data in (("flac", file), ("json", json.dumps({"text": ["a", "b"], "tag": ["x"]})))
    }
    (tmp_path / "sizes.json").write_text(json.dumps({"0.tar": len(files)}))
    write_tar(tmp_path / "0.tar", members)
    return Dataset(tmp_path, tokenizer, SourceOptions(prefer_audio=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("fill", ["pad", "repeatpad", "repeat"])
def test_the_front_end_equals_open_clips(tmp_path, tokenizer, fill, fusion, device):
    chance = np.random.default_rng(0)
    sounds = [(chance.integers(-9000, 9000, (length, 2)) / 32768).astype("f4") for length in (3000, 8000, 8030, 20_001)]
    dataset = open_clips(tmp_path, tokenizer, [encode_sound(sound, 16_000, "FLAC") for sound in sounds])
    (batch,) = Loader(dataset, 4, AudioTransform(**MEL, audio_fill=fill, fusion=fusion), train=False, device=device)
    assert batch.info[0].captions == ["a", "b"] and batch.info[0].labels == ["x"]
    for row, sound in enumerate(sounds):
        theirs = AudioPreprocess(MEL, fill, "fusion" if fusion else "trunc")((torch.from_numpy(sound.T), 16_000))
        assert batch.media["longer"][row] == theirs["longer"]
        torch.testing.assert_close(batch.media["waveform"][row].cpu(), theirs["waveform"], atol=1e-4, rtol=0)
        if fusion:
            torch.testing.assert_close(batch.media["mel_fusion"][row].cpu(), theirs["mel_fusion"], atol=0.05, rtol=0)


def test_formats_rates_and_bad_clips(tmp_path, tokenizer):
    kinds = [
        ("WAV", 8000, None),
        ("WAV", 44_100, "FLOAT"),
        ("FLAC", 48_000, "PCM_24"),
        ("OGG", 22_050, "VORBIS"),
        ("OGG", 48_000, "OPUS"),
        ("MP3", 44_100, None),
    ]
    good = [encode_sound(tone(440, rate, 0.6), rate, format, subtype) for format, rate, subtype in kinds]
    bad = [b"", b"<html>", good[0][:2000], good[2][:5000], b"\0\0\0\x20ftypM4A " + bytes(40)]
    (batch,) = Loader(open_clips(tmp_path, tokenizer, good + bad), 16, AudioTransform(**MEL), train=False, device="cpu")
    errors = (batch.media["waveform"] - torch.from_numpy(tone(440, 16_000, 0.5)))[:, 200:].square().mean(1).sqrt()
    assert len(errors) == 6 and errors[:3].max() < 1e-3 and errors.max() < 0.02
    assert [item.reason.split(":")[0] for item in batch.bad] == [
        "empty file",
        "not audio",
        *["damaged or cut short"] * 2,
        "M4A and AAC are not supported",
    ]


def test_channels_are_averaged_where_soundfile_decodes(tmp_path, tokenizer):
    channels = np.stack([tone(440, 16_000, 0.5), tone(300, 16_000, 0.5)], axis=1)
    dataset = open_clips(tmp_path, tokenizer, [encode_sound(channels, 16_000, "WAV", "FLOAT")])
    (batch,) = Loader(dataset, 1, AudioTransform(**MEL), train=False, device="cpu")
    assert np.allclose(batch.media["waveform"][0], channels.mean(axis=1), atol=1e-6)


def test_long_clips_get_a_seeded_window(tmp_path, tokenizer):
    dataset = open_clips(tmp_path, tokenizer, [encode_sound(np.arange(30_000, dtype=np.int16), 16_000, "WAV")])

    def starts(**options):
        batches = itertools.islice(Loader(dataset, 32, AudioTransform(**MEL), device="cpu", **options), 2)
        return torch.cat([(batch.media["waveform"][:, 0] * 32768).round() for batch in batches])

    assert starts().min() < 3000 and 19_000 < starts().max() <= 22_001
    assert starts(start_step=1)[:32].equal(starts()[32:]) and not starts(seed=1).equal(starts())


def test_the_gpu_graph_is_well_formed():
    assert [
        output.device
        for output in define_pipeline(AudioTransform(), 8, True, torch.device("cuda", 0), 4, 0.5)._graph_out
    ] == ["gpu"] * 2
