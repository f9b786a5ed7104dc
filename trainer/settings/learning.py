"""The settings of what learns, and how."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Literal

from dali_pipe.base.errors import InputError
from trainer.settings import conditions as when
from trainer.settings.conditions import (
    ADAM,
    CONTRASTIVE,
    FP16,
    LORA,
    MOMENTUM,
    PERTURBATION,
    PROBE,
    REAL_DATA,
    TEACHER,
    TRAINS_ENCODER,
)
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    Needs,
    Range,
    setting,
)

Tower = Literal["media", "text"]
_EARLY_SHARE = 0.8


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    optimizer: Literal["adamw", "adam", "sgd", "adamw8bit", "muon"] = setting(
        "adamw",
        "adamw8bit keeps its moments in a quarter of the memory; muon is Muon for the blocks' matrices and AdamW "
        "for the rest",
        resume="never",
    )
    lr: float | None = setting(
        None,
        "the peak learning rate (default: 5e-4; 1e-5 from pretrained weights; 1e-4 for LoRA)",
        POSITIVE,
        idle=when.no_tensor_takes(None, "lr"),
        resume="schedule",
        is_common=True,
    )
    weight_decay: float | None = setting(
        None,
        "default: 0.2 for AdamW and Muon, 0.01 with LoRA, else 0",
        NOT_NEGATIVE,
        idle=when.no_tensor_takes(None, "weight_decay"),
    )
    decay_all: bool = setting(False, "also decay norms, biases, positions and the logit scale", idle=when.NO_DECAY)
    betas: tuple[float, ...] = setting((0.9, 0.98), "Adam's two averaging rates", BELOW_ONE, count=2, needs=ADAM)
    eps: float = setting(1e-6, "Adam's epsilon", POSITIVE, needs=ADAM)
    momentum: float = setting(
        0.9,
        "SGD's or Muon's momentum",
        BELOW_ONE,
        needs=MOMENTUM,
        idle=when.CYCLED_MOMENTUM,
    )
    grad_clip: float = setting(1.0, "the greatest global gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    schedule: Literal["onecycle", "cosine", "linear", "constant", "restarts"] = setting(
        "onecycle", "how the learning rate moves", resume="schedule"
    )
    warmup: float = setting(
        0.1, "steps of warm-up or, below 1, their share of the run", NOT_NEGATIVE, resume="schedule"
    )
    cooldown: float = setting(
        0.0,
        "steps, or the share, of a linear fall to 0 at the end",
        NOT_NEGATIVE,
        needs=when.needs_schedule("constant"),
        resume="schedule",
    )
    restart_every: int = setting(
        5000, "steps in each cosine", POSITIVE, needs=when.needs_schedule("restarts"), resume="schedule"
    )
    cycle_momentum: bool = setting(
        False,
        "move beta 1 or the momentum from 0.95 to 0.85 and back",
        needs=when.needs_schedule("onecycle"),
        resume="schedule",
    )
    loss_scale: float = setting(65536.0, "the first loss scale", POSITIVE, needs=FP16, idle=when.NOT_FP16)
    loss_scale_interval: int = setting(
        2000, "good steps before the loss scale doubles", POSITIVE, needs=FP16, idle=when.NOT_FP16
    )
    ema_decay: float = setting(0.0, "keep a moving average of the weights, and evaluate and export that", BELOW_ONE)
    patch_dropout: float = setting(0.0, "the share of image patches dropped in training", BELOW_ONE, needs=CONTRASTIVE)


@dataclass(frozen=True, kw_only=True)
class TuningSettings:
    """Fine-tuning ("media" is the image or audio tower)"""

    freeze: tuple[Tower, ...] = setting(
        (), "towers that do not train", needs=TRAINS_ENCODER, idle=when.PROBE_HAS_NO_TEXT
    )
    freeze_media_blocks: int = setting(
        0,
        "freeze the media tower's input and this many blocks",
        NOT_NEGATIVE,
        needs=TRAINS_ENCODER,
        idle=when.whole_tower_frozen("media"),
    )
    freeze_text_blocks: int = setting(
        0,
        "freeze the text tower's input and this many blocks",
        NOT_NEGATIVE,
        needs=CONTRASTIVE,
        idle=when.whole_tower_frozen("text"),
    )
    unfreeze_media_blocks: int | None = setting(
        None, "freeze the media tower up to its last so many blocks", NOT_NEGATIVE, needs=when.only_freezing_of("media")
    )
    unfreeze_text_blocks: int | None = setting(
        None, "freeze the text tower up to its last so many blocks", NOT_NEGATIVE, needs=when.only_freezing_of("text")
    )
    freeze_after_epochs: float = setting(
        0.0,
        "train everything for this long before freezing",
        NOT_NEGATIVE,
        needs=Needs(
            "a --freeze flag, contrastive training on real data, and no --fsdp",
            lambda c: (
                (
                    c.freeze
                    or c.freeze_media_blocks
                    or c.freeze_text_blocks
                    or {c.unfreeze_media_blocks, c.unfreeze_text_blocks} != {None}
                )
                and not c.fsdp
                and REAL_DATA.holds(c)
                and CONTRASTIVE.holds(c)
            ),
        ),
        idle=when.NEVER_FREEZES,
    )
    media_lr: float | None = setting(
        None,
        "the media tower's learning rate",
        POSITIVE,
        needs=TRAINS_ENCODER,
        idle=when.no_tensor_takes("media", "lr"),
        resume="schedule",
    )
    text_lr: float | None = setting(
        None,
        "the text tower's learning rate",
        POSITIVE,
        needs=CONTRASTIVE,
        idle=when.no_tensor_takes("text", "lr"),
        resume="schedule",
    )
    new_lr: float | None = setting(
        None,
        "the learning rate of what pretrained weights lack: adapters, heads, a logit bias",
        POSITIVE,
        idle=when.no_tensor_takes("new", "lr"),
        resume="schedule",
    )
    media_weight_decay: float | None = setting(
        None,
        "the media tower's weight decay",
        NOT_NEGATIVE,
        needs=TRAINS_ENCODER,
        idle=when.no_tensor_takes("media", "weight_decay"),
    )
    text_weight_decay: float | None = setting(
        None,
        "the text tower's weight decay",
        NOT_NEGATIVE,
        needs=CONTRASTIVE,
        idle=when.no_tensor_takes("text", "weight_decay"),
    )
    new_weight_decay: float | None = setting(
        None, "the weight decay of new parameters", NOT_NEGATIVE, idle=when.no_tensor_takes("new", "weight_decay")
    )
    new_betas: tuple[float, ...] = setting(
        (), "Adam's averaging rates for new parameters", BELOW_ONE, count=2, needs=ADAM, idle=when.NOTHING_NEW
    )
    new_eps: float | None = setting(
        None, "Adam's epsilon for new parameters", POSITIVE, needs=ADAM, idle=when.NOTHING_NEW
    )
    new_momentum: float | None = setting(
        None, "the momentum of new parameters", BELOW_ONE, needs=MOMENTUM, idle=(when.NOTHING_NEW, when.CYCLED_MOMENTUM)
    )
    layer_decay: float = setting(
        1.0,
        "each block learns at this share of the next one's rate",
        Range("above 0 and at most 1", lambda value: 0 < value <= 1),
        needs=TRAINS_ENCODER,
        idle=when.NO_BLOCK_TRAINS,
    )
    lora_rank: int = setting(
        0,
        "train LoRA adapters of this rank, and nothing else",
        NOT_NEGATIVE,
        needs=CONTRASTIVE,
        resume="never",
        is_common=True,
    )
    lora_alpha: float | None = setting(
        None, "adapters are scaled by alpha / rank (default: twice the rank)", POSITIVE, needs=LORA, resume="never"
    )
    lora_dropout: float = setting(0.0, "dropout on the adapters' input", BELOW_ONE, needs=LORA, resume="never")
    lora_targets: tuple[str, ...] = setting(
        (), "names of the linear layers to adapt (default: attention's)", needs=LORA, resume="never"
    )


@dataclass(frozen=True, kw_only=True)
class CaptionSettings:
    """Captions"""

    captions_per_image: int = setting(
        1,
        "how many of a sample's captions each step uses, all as positives",
        Range("from 1 to 64", lambda value: 1 <= value <= 64),
        needs=CONTRASTIVE,
    )
    caption_loss: float | None = setting(
        None,
        "the weight of the decoder's loss, for CoCa and MaMMUT (default: 2, as in open_clip)",
        NOT_NEGATIVE,
        needs=CONTRASTIVE,
    )


@dataclass(frozen=True, kw_only=True)
class SearchTrainingSettings:
    """Training for search"""

    negatives: int | None = setting(
        None,
        "negative captions, and images, of each sample in a step (default: as many as samples have, up to 8)",
        NOT_NEGATIVE,
        needs=CONTRASTIVE,
    )
    matryoshka: tuple[int, ...] = setting(
        (), "also train the first so many dimensions to stand alone", POSITIVE, needs=CONTRASTIVE
    )


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Probes and the perturbation generator"""

    head: Literal["linear", "mlp"] = setting("linear", "the probe's classifier", needs=PROBE, resume="never")
    head_activation: Literal["relu", "elu", "prelu", "softmax", "sigmoid"] | None = setting(
        None, "applied to its output", needs=PROBE, resume="never"
    )
    normalize_features: bool = setting(False, "probe unit-length embeddings", needs=PROBE)
    mixup: float = setting(
        0.0, "mix inputs and labels by Beta(X, X); LAION uses 0.5", NOT_NEGATIVE, needs=PROBE, idle=when.NOTHING_TO_MIX
    )
    generator: str | None = setting(
        None, "start from this AnyAttack checkpoint", needs=PERTURBATION, resume="moved", is_path=True
    )
    noise_bound: float = setting(
        16.0, "the most that a pixel may change, in grey levels of 255", POSITIVE, needs=PERTURBATION
    )
    noise_hosts: int = setting(5, "images that each noise is tried on in a step", POSITIVE, needs=PERTURBATION)
    temperature: tuple[float, ...] = setting(
        (1.0, 0.07), "the loss's first and last temperature", POSITIVE, count=2, needs=PERTURBATION
    )
    temperature_steps: int = setting(
        10_000, "steps from the one to the other", POSITIVE, needs=PERTURBATION, idle=when.ONE_TEMPERATURE
    )
    sync_batch_norm: bool = setting(
        False, "take batch norm's statistics over all ranks", idle=(when.ONE_RANK, when.NO_BATCH_NORM)
    )


@dataclass(frozen=True, kw_only=True)
class ShortcutSettings:
    """Distillation and small images"""

    teacher: OwnCode | str | None = setting(
        None,
        "distil from this model's stored embeddings; it takes what --model takes",
        needs=Needs(
            "--task contrastive, a built-in --loss and real data",
            lambda c: c.task == "contrastive" and not isinstance(c.loss, OwnCode) and REAL_DATA.holds(c),
        ),
        resume="moved",
    )
    teacher_pretrained: str | None = setting(
        None, "the teacher's open_clip tag or file of weights", needs=TEACHER, resume="moved", is_path=True
    )
    teacher_views: int = setting(
        0,
        "store this many augmented views of each image, and train on exactly those (default: one plain view)",
        NOT_NEGATIVE,
        needs=Needs("--teacher and --augment", lambda c: c.teacher and c.augment),
    )
    distill_weight: float = setting(
        0.7, "the share of the loss that follows the teacher's similarities", SHARE, needs=TEACHER
    )
    distill_feature_weight: float = setting(
        4.0, "the weight of the cosine distance to the teacher's embeddings", NOT_NEGATIVE, needs=TEACHER
    )
    early_image_size: tuple[int | str, ...] = setting(
        (),
        "sizes for the first steps, each as SIZE or SIZE:SHARE (default: equal shares of the first 80%)",
        POSITIVE,
        needs=TRAINS_ENCODER,
        idle=when.SAME_SIZE,
    )

    @property
    def early_stages(self) -> list[tuple[int, float]]:
        """Each one's image size, and the share of the run at which it ends."""
        given = " ".join(map(str, self.early_image_size))
        if not given:
            return []
        if re.fullmatch(r"([1-9]\d{0,5}( |$))+", given):
            shares = [_EARLY_SHARE / len(self.early_image_size)] * len(self.early_image_size)
        elif re.fullmatch(r"([1-9]\d{0,5}:0?\.\d+( |$))+", given):
            shares = [float(stage.partition(":")[2]) for stage in given.split()]
        else:
            raise InputError(f"--early-image-size {given}: expected sizes like 112 160, or 112:0.5 160:0.3")
        if not min(shares) or math.fsum(shares) >= 1:
            raise InputError(f"--early-image-size {given}: each needs a share above 0, and some must be left over")
        sizes = [int(stage.partition(":")[0]) for stage in given.split()]
        return list(zip(sizes, itertools.accumulate(shares), strict=True))
