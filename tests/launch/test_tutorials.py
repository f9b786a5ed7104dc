"""The tutorials as written, but with a tiny model."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.families import write_siglip
from tests.samples import metrics

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (TUTORIALS / page).read_text(), re.S)


@pytest.fixture
def follow(daliclip, tmp_path, monkeypatch, capsys):
    """Gives the last output of each command. A block that begins with a file's name is saved under it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(blocks("catalogue.md")[0][1], {})

    def run(page, model="", stand_in=""):
        printed = {}
        for language, text in blocks(page):
            text = text.replace(model, stand_in).replace(" 192", " 8")
            if language != "bash":
                Path(text.split()[1]).write_text(text)
                continue
            for program, *words in map(shlex.split, text.replace("\\\n", " ").splitlines()):
                if program == "python":
                    runpy.run_path(words[0])
                    printed[words[0]] = capsys.readouterr().out
                else:
                    printed[words[0]] = daliclip(*words).out
        return printed

    yield run
    sys.modules.pop("mine", None)


def test_catalogue(follow, tmp_path):
    printed = follow("catalogue.md", "transformers:google/siglip-base-patch16-224", write_siglip(tmp_path / "siglip"))
    hits = [line.split("\t")[1] for line in printed["search"].splitlines()]
    assert len(set(hits)) == 5 and all(re.fullmatch(r"00\d\d", sku) for sku in hits)
    assert printed["query.py"].strip() == hits[0]
    before = metrics(tmp_path / "runs/tiles", "validation.jsonl")[0]["ndcg_10"]
    assert f"ndcg_10 {before:.4f}" in printed["eval"] and (tmp_path / "published/README.md").exists()


def test_cluster(follow, tiny_model, tmp_path):
    printed = follow("cluster.md", "ViT-B-32", tiny_model)
    assert metrics(tmp_path / "runs/trial")[-1]["step"] == 5 and (tmp_path / "curves.png").exists()
    assert "completions: 4" in printed["submit"]


def test_own_code(follow, tmp_path):
    printed = follow("own-code.md")
    assert float(re.search(r"text_to_image_r5 +([\d.]+)", printed["eval"])[1]) > 0.5
    assert (tmp_path / "mine-weights/model.safetensors").exists()
