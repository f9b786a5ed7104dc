import numpy as np
import pytest
import soundfile
import torch
from open_clip.audio.naflex_audio import AudioNaFlexCfg, AudioNaFlexPatchify

import trainer
from tests.samples import TINY_MODEL, encode_sound, metrics, tone, write_model
from trainer.models.open_clip.files import builtin_config

PITCHES = {"low": 200, "middle": 900, "high": 2500}


@pytest.fixture(scope="module")
def tones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    for name, hertz in PITCHES.items():
        (folder / name).mkdir()
        for number in range(4):
            sound = tone(hertz * (1 + number / 30), 8000, 0.3 + 0.3 * number)
            (folder / f"{name}/{number}.wav").write_bytes(
                encode_sound(sound + np.random.default_rng(0).normal(0, 0.01, len(sound)), 8000, "WAV")
            )
    return folder


def test_sound_trains_evaluates_embeds_packs_and_exports(train, daliclip, tones, tmp_path):
    daliclip("pack", tones, "--output", tmp_path / "packed", "--model", "CLAP-mini", "--caption-template", "{} tone")
    train("--lr", 1e-3, model="CLAP-mini", data=tmp_path / "packed", steps=40)
    scores = daliclip("eval", "--model", tmp_path / "run", "--data", tones, "--template", "{} tone", "--json").json()
    assert scores["top1"] == 1 and "text_to_audio_r1" in scores
    daliclip("embed", "--model", tmp_path / "run", "--data", tones, "--output", tmp_path / "out.npz")
    model, path = trainer.load(tmp_path / "run", device="cpu"), tones / "high/0.wav"
    assert np.allclose(np.load(tmp_path / "out.npz")["audio"][0], model.encode_audio(path)[0], atol=1e-5)
    daliclip("export", tmp_path / "run", "--format", "open_clip", "--output", tmp_path / "out")

    net = model.encoder.net
    patchify = AudioNaFlexPatchify(AudioNaFlexCfg.from_clip_audio_cfg(net.audio.cfg))
    patches = patchify((torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None], 8000))
    theirs = net.encode_audio({name: value[None] for name, value in patches.items()}, normalize=True)
    assert theirs[0] @ model.encode_audio(path)[0] > 0.999
    assert "no effect on an audio model" in train("--flip", 0.5, model="CLAP-mini", data=tones, run="no", expect=2).err


@pytest.mark.parametrize("options", ["", "--task probe --mixup 0.5"])
def test_fused_htsat_takes_a_step(train, tones, tmp_path, options):
    audio = {"model_type": "HTSAT", "model_name": "tiny", "enable_fusion": True, "clip_samples": 24_000}
    model = write_model(tmp_path / "model", {"embed_dim": 16, "audio_cfg": audio, "text_cfg": TINY_MODEL["text_cfg"]})
    train("--batch-size", 2, "--optimizer", "sgd", *options.split(), model=model, data=tones, steps=1)
    assert 0 < metrics(tmp_path / "run")[0]["grad_norm"] < np.inf


def test_weights_in_the_layout_of_laions_tags_load(tmp_path):
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    except OSError:
        pytest.skip("the model hub cannot be reached")
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = transformers.ClapModel(transformers.ClapConfig(text_config=small | {"layer_norm_eps": 1e-5})).eval()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    config = builtin_config("CLAP-HTSAT-tiny-Roberta-base")
    config["text_cfg"] |= {"hf_model_name": "FacebookAI/roberta-base", "hf_model_config": small}
    tokenizer.save_pretrained(tmp_path / "model")
    ours = trainer.load(write_model(tmp_path / "model", config), str(tmp_path / "pytorch_model.bin"), device="cpu")

    sound = np.random.default_rng(0).normal(0, 0.1, 480_000).astype("f4")
    features = transformers.ClapFeatureExtractor(truncation="rand_trunc", frequency_min=50)(
        sound, sampling_rate=48_000, return_tensors="pt"
    )
    with torch.no_grad():
        expected = theirs(**tokenizer(["a dog barks"], return_tensors="pt"), **features)
    found = ours.encode_audio(encode_sound(sound, 48_000, "WAV", "FLOAT")), ours.encode_text("a dog barks")
    torch.testing.assert_close(found, (expected.audio_embeds, expected.text_embeds), atol=1e-3, rtol=0)
