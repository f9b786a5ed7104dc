import pytest
import torch
import torch.nn.functional as F

from tests.samples import metrics, same_weights, weights
from trainer.models.noise_decoder import NoiseDecoder, _LinearAttention

TASK = ["--task", "perturbation", "--noise-hosts", 2, "--temperature-steps", 4]


def test_the_decoder_has_its_published_size():
    with torch.device("meta"):
        decoder = NoiseDecoder(512, 224)
        assert decoder(torch.empty(2, 512)).shape == (2, 3, 224, 224)
    assert sum(tensor.numel() for tensor in decoder.parameters()) == 27_926_907
    assert {"fc.0.weight", "upsample_blocks.8.attention.keys.bias", "upsample_blocks.7.bn.running_var"} < set(
        decoder.state_dict()
    )


@pytest.mark.parametrize("channels", [64, 32, 16])
def test_attention_equals_a_loop_over_heads(channels):
    attention, x = _LinearAttention(channels), torch.randn(2, channels, 3, 3)
    keys, queries, values = (layer(x).flatten(2) for layer in (attention.keys, attention.queries, attention.values))
    narrow, wide, heads = channels // 4 // 8, channels // 8, []
    for head in range(8):
        k, q = (part[:, head * narrow : (head + 1) * narrow] for part in (keys, queries))
        heads.append((F.softmax(k, 2) @ values[:, head * wide : (head + 1) * wide].mT).mT @ F.softmax(q, 1))
    torch.testing.assert_close(attention(x), x + attention.reprojection(torch.cat(heads, 1).view(x.shape)))


def test_the_generator_learns_within_its_bound_and_resumes_exactly(train, daliclip, pairs, tmp_path):
    train("--lr", 3e-3, run="base", steps=60)
    options = [
        *TASK,
        "--lr",
        1e-3,
        "--keep-every",
        22,
        "--caption-column",
        "none",
        "--schedule",
        "restarts",
        "--warmup",
        0,
    ]
    train(*options, model=tmp_path / "base", steps=25)
    assert [line["temperature"] for line in metrics(tmp_path / "run")[:7]] == pytest.approx(
        [0.07 ** (n / 4) for n in (0, 0, 1, 2, 3, 4, 4)]
    )
    assert all(weights(tmp_path / "run")[name].equal(tensor) for name, tensor in weights(tmp_path / "base").items())
    train(
        *options,
        "--resume-from",
        tmp_path / "run/checkpoints/step-000000022",
        model=tmp_path / "base",
        steps=25,
        run="resumed",
    )
    assert same_weights(tmp_path / "run", tmp_path / "resumed")

    scoring = ["eval", "--data", pairs, "--caption-column", "captions", "--json", "--model"]
    scores = daliclip(*scoring, tmp_path / "run", "--picture", tmp_path / "examples.png").json()
    assert 1 < scores["largest_noise"] <= 16.001
    assert scores["generator_cosine_to_target"] > scores["random_cosine_to_target"] + 0.01
    assert scores["clean_loss"] == pytest.approx(daliclip(*scoring, tmp_path / "base").json()["loss"], rel=1e-4)

    own = {
        name.replace("generator.", "module."): tensor
        for name, tensor in weights(tmp_path / "run").items()
        if "generator" in name
    }
    torch.save({"decoder_state_dict": own, "optimizer_state_dict": {}, "global_step": 500}, tmp_path / "published.pt")
    for generator in ("published.pt", "run"):
        found = daliclip(*scoring, tmp_path / "base", "--generator", tmp_path / generator, "--batch-size", 7).json()
        assert found == pytest.approx(scores, abs=1e-3)
