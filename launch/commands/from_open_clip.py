"""daliclip from-open-clip: our command for one of open_clip's, which its own parser reads."""

import argparse
import contextlib
import csv
import io
import math
import os
import re
import shlex
from dataclasses import dataclass, field, fields
from typing import Any

from dali_pipe.base.errors import InputError
from dali_pipe.sources.braces import expand_braces
from dali_pipe.sources.class_lists import IMAGENET
from dali_pipe.sources.sets import DescribedSet, described
from dali_pipe.storage.fs import url_in_pipe
from launch.parsing.arguments import as_flags
from launch.parsing.open_clip_flags import EXPLAINED, SAME_VALUE, WORKED_OUT
from launch.parsing.settings import FromOpenClipSettings
from trainer.settings.config import ModelSettings, SourceSettings, TrainConfig
from trainer.settings.setting import flag

_PROGRAM = re.compile(r"(.*/)?(\w+[./])*main(\.py)?")
_PRECISIONS = {"amp": "fp16", "fp32": "tf32", "amp_bf16": None, "amp_bfloat16": None}
_OPTIMIZERS = {"adamw": "adamw", "adam": "adam", "muon": "muon", "momentum": "sgd", "sgd": "sgd"}
_AUGMENTATIONS = {"scale": "crop_scale", "ratio": "crop_ratio", "gray_scale_prob": "grayscale"}


@dataclass
class Translation:
    theirs: argparse.Namespace
    given: set[str]  # the flags that are not at their defaults
    ours: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ranks: int | None = 1

    def note(self, name: str, text: str) -> None:
        self.notes.append(f"{flag(name)}: {text}")


def _parse(arguments: list[str]) -> Translation:
    from open_clip_train.params import parse_args

    try:
        with contextlib.redirect_stderr(complaint := io.StringIO()):
            theirs = parse_args(arguments)
    except (SystemExit, ValueError, SyntaxError) as error:
        cause = complaint.getvalue().rpartition("error: ")[2].strip() or error
        raise InputError(f"open_clip does not accept this command: {cause}") from None
    usual = vars(parse_args([f"--model={theirs.model}"]))
    return Translation(theirs, {name for name, value in vars(theirs).items() if value != usual[name]})


def _launch(words: list[str], t: Translation) -> None:
    """From what stands before open_clip's own arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in (
        "nproc_per_node",
        "nnodes",
        "node_rank",
        "master_addr",
        "master_port",
        "rdzv_endpoint",
        "max_restarts",
    ):
        parser.add_argument(*{f"--{name}", flag(name)}, dest=name, nargs="?")
    options = parser.parse_known_args(words)[0]
    counts = options.nproc_per_node or "1", options.nnodes or "1"
    if any(os.path.basename(word) == "srun" for word in words) or not all(map(str.isdecimal, counts)):
        t.ranks = None
        t.notes.append("the number of ranks is not in the command: add --nproc, or use `daliclip submit` or srun")
        return
    each, nodes = map(int, counts)
    t.ranks, t.ours["nproc"], t.ours["max_restarts"] = each * nodes, each if each > 1 else None, options.max_restarts
    if nodes > 1:
        master = options.rdzv_endpoint or options.master_addr or "HOST"
        master += "" if ":" in master else f":{options.master_port or 29500}"
        t.ours |= {"nodes": nodes, "node_rank": options.node_rank or 0, "master": master}
        t.notes.append("run it on every node, each with its own --node-rank")


def _sources(joined: str, t: Translation) -> list[str]:
    sources = joined.split("::")
    if any(source.startswith("pipe:") for source in sources):
        t.notes.append("pipe: commands are not run; the shards are read from their URL")
    return [url_in_pipe(source) or source if source.startswith("pipe:") else source for source in sources]


def _is_table(a: argparse.Namespace) -> bool:
    return a.dataset_type == "csv" or (
        a.dataset_type == "auto" and (a.train_data or a.val_data or "").endswith(("csv", "tsv"))
    )


def _data(t: Translation) -> None:
    a, ours = t.theirs, t.ours
    ours["train_data"] = ["synthetic"] if a.dataset_type.startswith("synthetic") else _sources(a.train_data or "", t)
    if a.train_data_upsampling_factors:  # open_clip weighs each shard
        pairs = zip(a.train_data_upsampling_factors.split("::"), ours["train_data"], strict=False)
        ours["train_weights"] = [float(factor) * len(expand_braces(source)) for factor, source in pairs]
    ours["val_data"] = ["::".join(_sources(a.val_data, t))] if a.val_data else []
    for name, path, classes in (("imagenet", a.imagenet_val, None), ("imagenet-v2", a.imagenet_v2, IMAGENET)):
        ours["val_data"] += [str(DescribedSet(path, name, classes=classes))] if path else []
    if _is_table(a):
        ours |= {"media_column": a.csv_img_key, "caption_column": a.csv_caption_key}
        ours["separator"] = "tab" if a.csv_separator in ("\t", "\\t") else a.csv_separator
    if "image_key" in t.given and ";" not in a.image_key:
        ours["media_column"] = a.image_key
    if a.json_text_key:
        keys = a.json_text_key.split(";")
        shares = [*(a.json_text_key_probs or [1]), *[0] * len(keys)]  # a key with no share is a fallback
        ours["caption_column"] = ",".join(map("{}:{:g}".format, keys, shares)) if len(keys) > 1 else keys[0]
    elif "text_key" in t.given:
        t.note("text_key", "Captions come from .txt, .text, .caption or .json members: check with `daliclip inspect`.")
    for name, value in a.aug_cfg.items():
        if name in _AUGMENTATIONS:
            ours[_AUGMENTATIONS[name]] = value
        elif name == "color_jitter" and a.aug_cfg.get("color_jitter_prob") and isinstance(value, tuple | list):
            ours |= {"color_jitter": value, "color_jitter_prob": a.aug_cfg["color_jitter_prob"]}
        elif name != "color_jitter_prob":
            t.note("aug_cfg", f"Missing: {name}={value}.")


def _steps_in_an_epoch(t: Translation) -> int | None:
    """As open_clip counts them."""
    a = t.theirs
    if not t.ranks:
        return None
    samples = a.train_num_samples
    if _is_table(a):
        try:
            with open(a.train_data, newline="", encoding="utf-8", errors="replace") as file:
                samples = sum(1 for row in csv.reader(file, delimiter=a.csv_separator.replace("\\t", "\t")) if row) - 1
        except (OSError, csv.Error, TypeError):
            return None
    if not samples:
        return None
    if _is_table(a) or a.dataset_type.startswith("synthetic"):
        batches = math.ceil(samples / t.ranks) // a.batch_size
    else:
        batches = math.ceil(math.ceil(samples / (a.batch_size * t.ranks)) / max(1, a.workers)) * max(1, a.workers)
    return batches // a.accum_freq


def _durations(t: Translation) -> None:
    a, ours, epoch = t.theirs, t.ours, _steps_in_an_epoch(t)
    if epoch:
        ours["steps"] = epoch * a.epochs
    elif a.train_num_samples and not _is_table(a):
        ours["samples"] = a.train_num_samples * a.epochs
        t.note(
            "save_frequency",
            "Here an epoch is a pass over all the data. To save and validate as often as open_clip, give --keep-every "
            f"and --val-every as {a.train_num_samples} over the global batch.",
        )
    else:
        ours["epochs"] = a.epochs
        t.note(
            "epochs", "These are passes over the data, with no batch dropped, so the steps may differ from open_clip's."
        )
    if a.accum_freq > 1 and t.ranks:
        ours["global_batch_size"] = a.batch_size * a.accum_freq * t.ranks
    elif a.accum_freq > 1:
        t.note("accum_freq", f"Add --global-batch-size, as {a.batch_size * a.accum_freq} times the number of ranks.")
    validation = (a.val_frequency if a.val_data else a.zeroshot_frequency) if ours["val_data"] else 0
    for name, epochs in {
        "checkpoint" if a.delete_previous_checkpoint else "keep": a.save_frequency,
        "val": validation,
    }.items():
        if epochs:
            ours |= {f"{name}_every": epoch * epochs} if epoch else {f"{name}_epochs": epochs}
    ours["keep_last"] = 1 if a.delete_previous_checkpoint else None
    if a.lr_scheduler not in ("cosine", "const", "const-cooldown"):
        raise InputError(f"--lr-scheduler {a.lr_scheduler}: open_clip has cosine, const and const-cooldown")
    ours["schedule"] = "cosine" if a.lr_scheduler == "cosine" and not a.skip_scheduler else "constant"
    if a.skip_scheduler:
        ours["warmup"] = 0
    elif a.lr_scheduler == "const-cooldown" and a.epochs_cooldown:
        ours["cooldown"] = epoch * a.epochs_cooldown if epoch else min(a.epochs_cooldown / a.epochs, 0.999999)


def _learning(t: Translation) -> None:
    a, ours = t.theirs, t.ours
    optimizer = _OPTIMIZERS.get(a.opt.lower().removeprefix("timm/"))
    if not optimizer or a.opt.lower() == "timm/sgd":
        t.note(
            "opt", f"{a.opt} is missing, so this uses {optimizer or 'adamw'}{', without Nesterov' * bool(optimizer)}."
        )
    ours["optimizer"] = None if optimizer == "adamw" else optimizer
    if optimizer == "sgd":
        ours["eps"] = None
    else:  # timm's optimizers have defaults of their own
        ours |= {"betas": [a.beta1 or 0.9, a.beta2 or (0.95 if optimizer == "muon" else 0.999)], "eps": a.eps or 1e-8}
        ours["momentum"] = a.momentum or 0.95 if optimizer == "muon" else None
    ours["loss"] = "siglip" if a.siglip else "clip" if "siglip" in a.model.lower() else None
    ours["freeze"] = []
    for tower, name, groups in (
        ("media", "lock_image", a.lock_image_unlocked_groups),
        ("text", "lock_text", a.lock_text_unlocked_layers),
    ):
        if getattr(a, name) and groups:
            ours[f"unfreeze_{tower}_blocks"] = groups - 1
            t.note(name, "open_clip's first unlocked group is the head. Here the last norm always trains with it.")
            if tower == "text":
                t.note(
                    name, f"open_clip 3 has no such group in a Hugging Face text tower: for that, unfreeze {groups}."
                )
        elif getattr(a, name):
            ours["freeze"].append(tower)
    if decays := [decay for decay in (a.image_layer_decay, a.audio_layer_decay, a.text_layer_decay) if decay]:
        ours["layer_decay"] = decays[0]
        t.note("layer_decay", f"One value, here {decays[0]}, holds for both towers.")
    if a.distill_model:
        ours |= {"distill_weight": 0.5, "distill_feature_weight": 0}
        t.note(
            "distill_model",
            "The teacher's embeddings are stored once (see --teacher-views), and the two losses averaged.",
        )


def _surroundings(t: Translation) -> None:
    a, ours = t.theirs, t.ours
    ours["output"] = os.path.join(a.remote_sync or a.logs, a.name or re.sub(r"[^\w.-]+", "-", a.model).strip("-"))
    if not a.name:
        t.note("name", "The run folder has no date in its name, so that the same command resumes it.")
    ours["device"] = "cpu" if a.device == "cpu" else None
    ours["precision"] = _PRECISIONS.get(a.precision, a.precision.removeprefix("pure_"))
    if a.device == "cpu" and a.precision == "fp32":
        ours["precision"] = "fp32"
    if "precision" not in t.given and a.device != "cpu":
        t.note("precision", "This trains in bf16. open_clip 3 takes fp16 by default: for that, add --precision fp16.")
    if a.precision not in _PRECISIONS:
        t.note("precision", "Weights stay float32; only the products are rounded.")
    if size := a.force_image_size:
        ours["image_size"] = size[0]
        t.notes += ["--force-image-size: Missing: images here are square."] * (len(set(size)) > 1)
    if a.image_interpolation == "random":
        t.note("image_interpolation", "Missing: a random filter.")
    else:
        ours["interpolation"] = a.image_interpolation
    services = set(a.report_to.split(",")) - {""}
    ours["wandb_project"] = a.wandb_project_name if services & {"wandb", "all"} else None
    t.notes += [f"--report-to: Missing: {name}." for name in sorted(services - {"wandb", "tensorboard", "all"})]
    ours["cuda_graphs"] = a.torchcompile_mode in ("reduce-overhead", "max-autotune") and a.device != "cpu" or None
    if a.pretrained == "openai" and "quickgelu" not in a.model and not a.force_quick_gelu:
        t.note("pretrained", "These weights get QuickGELU, which they were trained with. open_clip only warns.")
    if {"coca_caption_loss_weight", "coca_contrastive_loss_weight"} & set(t.given):
        ours["caption_loss"] = a.coca_caption_loss_weight / (a.coca_contrastive_loss_weight or 1)
        if not a.coca_contrastive_loss_weight:
            t.note("coca_contrastive_loss_weight", "Missing: the contrastive loss cannot be turned off.")
    if a.use_naflex or a.naflex_seq_lens:
        from trainer.models.open_clip.files import builtin_config, builtin_names

        name = a.model.replace("/", "-")
        usual = builtin_config(name).get("vision_cfg", {}).get("image_seq_len") if name in builtin_names() else None
        if usual or name not in builtin_names():
            ours["max_patches"] = max(a.naflex_seq_lens or [0]) or usual
            t.note("use_naflex", "Every batch has the same number of samples, and one --max-patches.")
        else:
            t.note("use_naflex", EXPLAINED["force_naflex_vision"])


def translate(words: list[str]) -> tuple[list[list[str]], list[str]]:
    """The commands, and a line for each difference."""
    words = [word for word in (shlex.split(words[0]) if len(words) == 1 else words) if word.strip()]
    start = next(
        (at + 1 for at, word in enumerate(words) if _PROGRAM.fullmatch(word) and not words[0].startswith("-")), 0
    )
    t = _parse(words[start:])
    a = t.theirs
    always = {"model", "batch_size", "lr", "eps", "wd", "warmup"}
    t.ours = {ours: getattr(a, name) for name, ours in SAME_VALUE.items() if name in t.given | always}
    t.ours["grad_clip"] = a.grad_clip_norm or 0
    _launch(words[:start], t)
    for part in (_data, _durations, _learning, _surroundings):
        part(t)
    for name in sorted(t.given - SAME_VALUE.keys() - WORKED_OUT.keys()):
        t.note(name, EXPLAINED.get(name, "Missing: this daliclip does not know it."))
    variables = [word for word in words[:start] if re.match(r"[A-Z_]+=", word)]
    if t.ours["train_data"] == [""]:
        if not t.ours["val_data"]:
            raise InputError("that command has neither --train-data nor data to evaluate on")
        if a.resume == "latest":
            raise InputError("--resume latest: name the file of weights to evaluate")
        t.ours["pretrained"] = a.resume or t.ours.get("pretrained")
        names = [field.name for kind in (ModelSettings, SourceSettings) for field in fields(kind)]
        shared = as_flags({name: t.ours.get(name) for name in (*names, "batch_size", "device")})
        sets = [as_flags({"data": of.source, "classes": of.classes}) for of in map(described, t.ours["val_data"])]
        notes = [
            note
            for note in t.notes
            if not note.startswith(("--epochs", "--name", "--resume", "--save-frequency", "--precision: This"))
        ]
        return [[*variables, "daliclip", "eval", *of_set, *shared] for of_set in sets], notes
    try:
        TrainConfig(**{name: value for name, value in t.ours.items() if value is not None})
    except InputError as error:
        t.notes.append(f"this command needs one more change: {error}")
    return [[*variables, "daliclip", "train", *as_flags(t.ours)]], t.notes


def run_from_open_clip(settings: FromOpenClipSettings, words: list[str]) -> None:
    if not words:
        raise InputError("put open_clip's command, or its arguments, after --")
    commands, notes = translate(words)
    print(*map(shlex.join, commands), *(f"# {' '.join(note.split())}" for note in dict.fromkeys(notes)), sep="\n")
