"""daliclip demo: from nothing to a trained model, with no download."""

import itertools
import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from dali_pipe.base.errors import InputError
from dali_pipe.storage.fs import children, is_remote
from launch.commands.model_commands import run_train
from launch.parsing.settings import DemoSettings
from trainer.runtime.outcome import DONE
from trainer.settings.config import TrainConfig
from trainer.store.lines import read_lines
from trainer.store.ownership import check_run_may_write
from trainer.store.run_folder import RunFolder

_COLOURS = {
    "red": "#e03131",
    "orange": "#fd8d14",
    "yellow": "#ffe53b",
    "green": "#2f9e44",
    "blue": "#1c64f2",
    "purple": "#9c36b5",
    "white": "#f8f9fa",
    "black": "#141414",
}
# The distances of each outline's corners from its centre, going round.
_SHAPES: dict[str, list[float]] = {
    "circle": [1] * 32,
    "triangle": [1.2] * 3,
    "diamond": [1.15, 0.7] * 2,
    "star": [1.2, 0.45] * 5,
}
_PLACES = {"top left": (0.3, 0.3), "top right": (0.7, 0.3), "bottom left": (0.3, 0.7), "bottom right": (0.7, 0.7)}
_HELD_OUT, _DRAWINGS_PER_SCENE, _SIDE = 200, 6, 128
_MODEL = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 96, "head_width": 24, "layers": 3},
    "text_cfg": {"context_length": 24, "width": 64, "heads": 4, "layers": 2},
}


def _draw(scene: tuple[str, ...], chance: random.Random) -> Image.Image:
    colour, shape, place, background = scene
    image = Image.new("RGB", (_SIDE, _SIDE), _COLOURS[background])
    x, y = (_SIDE * (share + chance.uniform(-0.03, 0.03)) for share in _PLACES[place])
    radius, tilt, corners = _SIDE * chance.uniform(0.21, 0.25), chance.uniform(-0.15, 0.15), _SHAPES[shape]
    angles = [tilt + 2 * math.pi * corner / len(corners) for corner in range(len(corners))]
    outline = [
        (x + radius * reach * math.sin(a), y - radius * reach * math.cos(a))
        for reach, a in zip(corners, angles, strict=True)
    ]
    ImageDraw.Draw(image).polygon(outline, _COLOURS[colour])
    return image


def write_shapes(folder: Path) -> None:
    """Captioned drawings. The held-out ones show combinations that training never sees."""
    chance = random.Random(0)
    scenes = [scene for scene in itertools.product(_COLOURS, _SHAPES, _PLACES, _COLOURS) if scene[0] != scene[3]]
    chance.shuffle(scenes)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, chosen in (("held-out", scenes[:_HELD_OUT]), ("train", scenes[_HELD_OUT:] * _DRAWINGS_PER_SCENE)):
        lines = []
        for number, scene in enumerate(chosen):
            name = f"images/{split}-{number}.jpg"
            _draw(scene, chance).save(folder / name, quality=90)
            lines.append(json.dumps({"image": name, "caption": "{} {} at the {} on {}".format(*scene)}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": _MODEL}))


def run_demo(settings: DemoSettings) -> int:
    if is_remote(settings.output):
        raise InputError(f"--output {settings.output}: must be a local path, since the demo draws its data there")
    run = Path(settings.output)
    data = run / "shapes"
    check_run_may_write(str(run))
    if not (data / "open_clip_config.json").exists():
        if children(str(data)) and not (data / "images/held-out-0.jpg").exists():
            raise InputError(f"--output {run}: the demo would overwrite what is in {data}. Choose another.")
        print(f"drawing captioned shapes into {data}", flush=True)
        write_shapes(data)
    config = TrainConfig(
        model=f"local-dir:{data}",
        train_data=(str(data / "train.jsonl"),),
        val_data=(f"held-out={data / 'held-out.jsonl'}",),
        output=str(run),
        batch_size=64,
        steps=settings.steps,
        lr=2e-3,
        compile=False,
        log_every=50,
        val_every=max(1, settings.steps // 5),
    )
    if (status := run_train(config)) != DONE:
        return status
    print(
        f"\nFinding the right one of {_HELD_OUT} unseen pictures from its caption:"
        f"\n{'step':>8}{'first':>9}{'in top 5':>11}"
    )
    print(f"{'chance':>8}{1 / _HELD_OUT:>9.1%}{5 / _HELD_OUT:>11.1%}")
    for line in read_lines(RunFolder(run).validation):
        print(f"{line['step']:>8}{line['text_to_image_r1']:>9.1%}{line['text_to_image_r5']:>11.1%}")
    print(f"Queries and their matches: {run / 'examples' / 'held-out.png'}")
    return DONE
