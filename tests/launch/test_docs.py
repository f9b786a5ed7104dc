"""The README's commands run, the other pages' commands parse, and the generated page is current."""

import configparser
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from launch.cli import COMMANDS
from launch.commands.from_open_clip import translate
from launch.parsing.arguments import parse
from launch.parsing.recipe_files import RECIPES
from launch.reference import reference
from tests.samples import captions, encode, metrics, picture, write_shard
from trainer.runtime.extras import EXTRAS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("daliclip ", "make ", "pip "))]


def declared_extras():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return {name: packages.split() for name, packages in setup["options.extras_require"].items()}


def test_the_readmes_commands_run(daliclip, tiny_model, tmp_path, monkeypatch):
    """As written, but for the sizes. `make` is asked what it would run, since these tests are one of its targets."""
    (tmp_path / "shards").mkdir()
    write_shard(tmp_path / "shards/0.tar", [encode(picture(number)) for number in range(8)])
    (tmp_path / "0.jpg").write_bytes(encode(picture(0)))
    (tmp_path / "test.csv").write_text(f"image,caption\n0.jpg,{captions(0)[0]}\n")
    monkeypatch.chdir(tmp_path)
    smaller = {"--model": {"ViT-B-32": tiny_model}, "--nproc": {"8": "1"}, "--batch-size": {"512": "64"}}
    for program, *words in commands(ROOT / "README.md"):
        if program == "make":
            plan = subprocess.run(["make", "-sn", "-C", ROOT, *words], capture_output=True, text=True, check=True)
            program = {"demo": "daliclip demo", "test": "pytest -q"}[words[0]]
            assert plan.stdout.splitlines()[-1].startswith(f".venv/bin/{program}")
        elif program == "pip":
            assert set(re.search(r"\[(.*)\]", words[-1])[1].split(",")) <= set(declared_extras())
        else:
            sized = [smaller.get(before, {}).get(word, word) for before, word in zip(["", *words], words, strict=False)]
            daliclip(*sized, *["--no-compile"] * (words[0] == "train"))
    assert metrics(tmp_path / "runs/b32")[-1]["samples"] == 32 * 8
    assert (tmp_path / "sheet.png").exists() and (tmp_path / "exported/open_clip_config.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for program, name, *words in commands(page):
        if program == "daliclip":
            if "--" in words:
                words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
                if name == "from-open-clip":
                    assert translate(passed_on)[0]
                elif page.parent.name != "tutorials":
                    parse("train", COMMANDS["train"].settings, passed_on)
            if page.parent.name == "tutorials" or words[:1] == ["runs/b32"]:  # they need files; see test_tutorials.py
                continue
            parse(name, COMMANDS[name].settings, words, COMMANDS[name].positional)
    for link, _, heading in re.findall(r"\]\((?!https:)([^)#]*)(#([^)]*))?\)", page.read_text()):
        assert (target := page.parent / link if link else page).exists(), link
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipes_own_command_parses_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir(name)
    words = shlex.split(re.search(r"daliclip train (.*)", RECIPES[name].read_text())[1])
    assert words[0] == name and parse("train", COMMANDS["train"].settings, words).lr


def test_a_missing_extra_names_what_to_install(train, monkeypatch):
    assert {name: shlex.split(packages) for name, packages in EXTRAS.items()}.items() <= declared_extras().items()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers>=5' sentencepiece" in train(model="transformers:any", expect=2).err


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "python -m launch.reference > docs/flags.md"


def test_the_documented_loop_runs(pairs):
    example = (ROOT / "docs/data.md").read_text().split("```python\n")[1].split("```")[0]
    names = {}
    exec(example.replace("shards/*.tar", str(pairs)).replace("256", "4") + "    break\n", names)
    assert names["images"].shape == (4, 3, 224, 224) and names["tokens"].shape == (4, 77)
    exec((ROOT / "docs/data.md").read_text().split("```python\n")[2].split("```")[0], names)
    assert names["keys"][1].endswith("1.jpg") and names["labels"][:2] == [["red"], ["green"]]
