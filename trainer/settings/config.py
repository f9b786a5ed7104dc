"""Every setting of a training run. Flags and YAML keys are made from these fields. Imports no torch."""

import re
from dataclasses import dataclass
from typing import Literal

from dali_pipe.base.errors import InputError
from trainer.settings import conditions as when
from trainer.settings.conditions import (
    CONTRASTIVE,
    REAL_DATA,
    SYNTHETIC,
    VALIDATION,
)
from trainer.settings.conversion import Source
from trainer.settings.data import AugmentationSettings, DocumentSettings, SelectionSettings, SourceSettings
from trainer.settings.learning import (
    CaptionSettings,
    OptimizerSettings,
    SearchTrainingSettings,
    ShortcutSettings,
    TaskSettings,
    TuningSettings,
)
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import (
    NOT_NEGATIVE,
    POSITIVE,
    PROPER_SHARE,
    REQUIRED,
    SHARE,
    Needs,
    Range,
    changeable,
    check_settings,
    flag,
    setting,
)

_LOSSES = {
    "contrastive": ("clip", "siglip", "multi-positive", "py:NAME"),
    "probe": ("ce", "bce", "mse"),
    "perturbation": (),
}
LENGTHS = ("steps", "epochs", "samples")
_PORTS = Range("from 1 to 65535", lambda value: 0 < value < 2**16)
_SEEDS = Range("0 or more and below 2**64", lambda value: 0 <= value < 2**64)


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([KMBT])", text.upper())
    if not match or not (count := round(float(match[1]) * 1000 ** ("KMBT".index(match[2]) + 1))):
        raise InputError(f"--samples {text}: expected a number above 0, such as 50000, 400M or 12.8B")
    return count


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """Devices and processes"""

    nproc: int | None = changeable(None, "processes to start on this node, one per GPU", POSITIVE, is_common=True)
    nodes: int | None = changeable(None, "nodes that each run this command", POSITIVE, per_start=True)
    node_rank: int | None = changeable(
        None, "this node's number, from 0", NOT_NEGATIVE, needs=when.NODES, per_node=True, per_start=True
    )
    master: str | None = changeable(
        None, "HOST:PORT at which the others reach node 0", needs=when.NODES, per_node=True, per_start=True
    )
    device: Literal["auto", "cuda", "cpu"] = changeable("auto", "auto takes a GPU where there is one")
    precision: Literal["auto", "bf16", "fp16", "tf32", "fp32"] = changeable(
        "auto", "auto is bf16 on a GPU (fp16 before Ampere) and fp32 on a CPU", idle=when.TF32_ON_CPU
    )
    decode_threads: int | None = changeable(
        None, "DALI's threads on each rank (default: its share of the cores)", POSITIVE, needs=REAL_DATA, per_node=True
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model"""

    model: OwnCode | str = setting(
        REQUIRED,
        "an open_clip name, local-dir:PATH, hf-hub:ID, RWKV-CLIP-B-32, transformers:ID, timm:NAME+transformers:ID, "
        "a run folder or your own code",
        resume="moved",
        is_common=True,
    )
    pretrained: str | None = setting(
        None,
        "an open_clip tag, a file of weights, or the new place of a LoRA run's base",
        resume="moved",
        is_path=True,
        is_common=True,
    )
    image_size: int | None = setting(
        None, "another input size; a pretrained position table is resized", POSITIVE, resume="never"
    )
    max_patches: int | None = setting(
        None,
        "keep each image's aspect ratio, in at most so many patches; for NaFlex models",
        Range("from 1 to 16,384", lambda value: 1 <= value <= 16_384),
        resume="never",
    )
    context_length: int | None = setting(
        None, "another caption length; a pretrained position table is resized", POSITIVE, resume="never"
    )
    image_mean: tuple[float, ...] = setting(
        (), "the three channels' means (default: the model's)", SHARE, count=3, resume="never"
    )
    image_std: tuple[float, ...] = setting((), "their deviations", POSITIVE, count=3, resume="never")
    quick_gelu: bool = setting(False, "use QuickGELU in an open_clip model, as OpenAI's weights need", resume="never")
    embed_dim: int | None = setting(
        None, "the width of an IMAGE+TEXT model's projections (default: 512)", POSITIVE, resume="never"
    )
    audio_fill: Literal["pad", "repeatpad", "repeat"] | None = setting(
        None, "how a short clip is brought to length (default: the model's)", resume="never"
    )
    trust_code: bool = changeable(False, "import the py: code that a run folder names", per_start=True)

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """The job"""

    train_data: tuple[Source, ...] = changeable(
        REQUIRED, "files, folders, globs, brace patterns or URLs, or 'synthetic'", is_common=True
    )
    output: str = changeable(
        REQUIRED,
        "the run folder, or its URL in a bucket; the same command resumes from it",
        is_path=True,
        is_common=True,
    )
    task: Literal["contrastive", "probe", "perturbation"] | OwnCode = setting(
        "contrastive", "what to train", resume="never"
    )
    loss: Literal["clip", "siglip", "multi-positive", "ce", "bce", "mse"] | OwnCode | None = setting(
        None,
        "default: clip, or multi-positive where samples share an image or a group; siglip for a model with a logit "
        "bias; bce for a probe",
        idle=when.NO_GROUPS,
        resume="moved",
    )
    train_weights: tuple[float, ...] = setting(
        (), "each source's share of each batch (default: its size)", POSITIVE, needs=REAL_DATA, idle=when.ONE_SOURCE
    )
    batch_size: int | Literal["auto"] | None = changeable(
        None,
        "samples on one device at a time, or auto (default: its whole share, or 64); it shapes batch norm, mixup "
        "and the perturbation loss",
        POSITIVE,
        is_common=True,
    )
    global_batch_size: int | None = setting(
        None,
        "samples per step, all contrasted with each other (default: batch size x ranks)",
        POSITIVE,
        resume="never",
        is_common=True,
    )
    steps: int | None = setting(None, "the length of the run", POSITIVE, resume="schedule", is_common=True)
    epochs: float | None = changeable(
        None, "its length in passes over the data (default: 32)", POSITIVE, needs=REAL_DATA, is_common=True
    )
    samples: int | str | None = changeable(None, "its length in samples seen, as 12.8B or 400M", POSITIVE)
    seed: int = setting(0, "decides initial weights, order, augmentation and dropout", _SEEDS)


@dataclass(frozen=True, kw_only=True)
class SpeedSettings:
    """Speed and memory"""

    compile: bool | None = changeable(None, "compile the towers and the loss (default: on a GPU)")
    cuda_graphs: bool = changeable(
        False,
        "replay the compiled towers as CUDA graphs",
        needs=Needs("--compile on a GPU", lambda c: c.compile is not False and c.device != "cpu"),
        idle=when.ON_CPU,
    )
    activation_checkpointing: bool | None = changeable(
        None,
        "recompute activations in the backward pass, to save memory (default: on a GPU, those that do not fit)",
        idle=when.FROZEN_PROBE,
    )
    fsdp: bool = changeable(False, "shard weights, gradients and optimizer state over the ranks", idle=when.ONE_RANK)
    bf16_gradients: bool = setting(False, "exchange gradients in bf16, which rounds them", idle=when.ONE_RANK)
    float8: bool = setting(
        False,
        "round the blocks' matrix products to float8 (Ada, Hopper or later; a CPU imitates it)",
        needs=Needs("--task contrastive and no LoRA", lambda c: CONTRASTIVE.holds(c) and not c.lora_rank),
    )
    prefetch: int = changeable(3, "decoded batches kept ready, up to 512 MiB", POSITIVE, needs=REAL_DATA, per_node=True)
    hardware_decoder_share: float | None = changeable(
        None,
        "the share of JPEGs for the GPU's fixed decoder (default: by the threads)",
        SHARE,
        needs=Needs("real data on a GPU", lambda c: REAL_DATA.holds(c) and c.device != "cpu"),
        idle=(when.ON_CPU, when.ON_AUDIO),
    )
    read_buffer_gb: float = changeable(
        2.0, "memory on each rank for blocks that were read ahead", POSITIVE, needs=REAL_DATA, per_node=True
    )


@dataclass(frozen=True, kw_only=True)
class WatchingSettings:
    """Logs and validation"""

    log_every: int = changeable(10, "steps between log lines", POSITIVE)
    val_data: tuple[Source, ...] = changeable(
        (), "validation sets, each as SRC or NAME=SRC, or a suite", is_common=True
    )
    val_split: float | None = changeable(
        None,
        "do not train on this share of the data, and validate on at most 50,000 of its samples",
        PROPER_SHARE,
        needs=REAL_DATA,
        is_common=True,
    )
    keep_overlap: bool = changeable(
        False,
        "also score the samples of --val-data that are trained on",
        needs=Needs("--val-data", lambda c: c.val_data),
    )
    val_every: int | None = changeable(
        None,
        "steps between validations (default: 1000, or fewer in a short run)",
        POSITIVE,
        # A stored resolved.yaml may spell out 1000 for a run that never validates.
        needs=Needs(VALIDATION.description, lambda c: VALIDATION.holds(c) or c.val_every == 1000),
    )
    val_epochs: float | None = changeable(None, "the same in passes over the data", POSITIVE, needs=VALIDATION)
    template: tuple[str, ...] = changeable(
        (),
        "zero-shot prompts, with {} for the class",
        needs=VALIDATION,
        idle=(when.NO_PROMPTS, when.NO_LABELS),
        is_prose=True,
    )
    tensorboard: bool = changeable(True, "write RUN/tensorboard")
    wandb_project: str | None = changeable(None, "also log to this Weights & Biases project")
    metrics_port: int | str | None = changeable(
        None,
        "serve Prometheus metrics from rank 0, as PORT or HOST:PORT (default host: loopback on one node)",
        _PORTS,
        per_node=True,
    )
    peak_tflops: float | None = changeable(
        None, "one device's peak, for MFU (default: known for common GPUs)", POSITIVE
    )
    profile: bool = changeable(False, "write a trace of three steps to RUN/profile")


@dataclass(frozen=True, kw_only=True)
class RecoverySettings:
    """Checkpoints and faults"""

    checkpoint_every: int | None = changeable(
        None, "steps between checkpoints", POSITIVE, idle=when.beyond_last_step("checkpoint_every")
    )
    checkpoint_epochs: float | None = changeable(None, "the same in passes over the data", POSITIVE, needs=REAL_DATA)
    checkpoint_minutes: float = changeable(30.0, "the longest time between checkpoints", POSITIVE)
    keep_last: int = changeable(3, "recent checkpoints to keep", POSITIVE)
    keep_every: int | None = changeable(
        None,
        "save at multiples of this step, and keep those for good",
        POSITIVE,
        idle=when.beyond_last_step("keep_every"),
    )
    keep_epochs: float | None = changeable(None, "the same in passes over the data", POSITIVE, needs=REAL_DATA)
    keep_best: int = changeable(1, "checkpoints to keep for their validation score", NOT_NEGATIVE, needs=VALIDATION)
    best_metric: str | None = changeable(
        None,
        "that score: METRIC, SET/METRIC, or mean, of all sets (default: the first set's loss; top1 for class folders)",
        needs=VALIDATION,
    )
    resume_from: str | None = changeable(
        None, "start a new --output from another run's checkpoint, with all its state", is_path=True, per_start=True
    )
    skip_batches: int = changeable(
        0,
        "global batches to pass over at that point",
        NOT_NEGATIVE,
        needs=Needs("--resume-from", lambda c: c.resume_from),
        per_start=True,
    )
    allow_change: tuple[str, ...] = changeable(
        (),
        "settings that may differ from the checkpoint's, as in: lr train_data",
        idle=when.NO_CHECKPOINT,
        per_start=True,
    )
    new_schedule: bool = changeable(
        False,
        "begin the given schedule at the checkpoint, and run it until --steps",
        idle=(when.NO_CHECKPOINT, when.SAME_SCHEDULE),
    )
    time_limit: float | None = changeable(None, "save and exit 75 after this many minutes", POSITIVE)
    hang_timeout: float = changeable(900.0, "seconds without progress after which the job ends", POSITIVE)
    max_restarts: int = changeable(
        0, "times to carry on from the last checkpoint after a rank dies or hangs", NOT_NEGATIVE
    )
    max_skipped_steps: int = changeable(25, "non-finite steps in a row that stop the run", POSITIVE)
    max_bad_share: float = changeable(
        0.1,
        "a greater share of unusable samples, in any set, stops the run",
        SHARE,
        needs=Needs("real data", lambda c: REAL_DATA.holds(c) or c.val_data),
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    JobSettings,
    ModelSettings,
    OptimizerSettings,
    SourceSettings,
    SelectionSettings,
    AugmentationSettings,
    TuningSettings,
    CaptionSettings,
    SearchTrainingSettings,
    DocumentSettings,
    TaskSettings,
    ShortcutSettings,
    DeviceSettings,
    SpeedSettings,
    WatchingSettings,
    RecoverySettings,
):
    """Train a model, or resume training it."""

    def __post_init__(self) -> None:
        if self.grad_clip is None:  # open_clip's way to turn clipping off
            object.__setattr__(self, "grad_clip", 0.0)
        check_settings(self)
        _ = self.early_stages  # which refuses what it cannot read
        if self.loss and self.task in _LOSSES:
            losses = _LOSSES[self.task]
            if ("py:NAME" if isinstance(self.loss, OwnCode) else self.loss) not in losses:
                raise InputError(
                    f"--loss {self.loss} is not for --task {self.task}, which takes {', '.join(losses) or 'none'}"
                )
        if not (port := str(self.metrics_port or 1).rpartition(":")[2]).isdecimal() or not _PORTS.holds(int(port)):
            raise InputError(f"--metrics-port {self.metrics_port}: expected PORT or HOST:PORT")
        if len(lengths := [flag(name) for name in LENGTHS if getattr(self, name)]) > 1:
            raise InputError(f"give {lengths[0]} or {lengths[1]}, not both")
        if isinstance(self.samples, str):
            object.__setattr__(self, "samples", _count(self.samples))
        for name in ("val", "checkpoint", "keep"):
            if getattr(self, f"{name}_epochs") and getattr(self, f"{name}_every") != getattr(
                TrainConfig, f"{name}_every"
            ):
                raise InputError(f"give --{name}-every or --{name}-epochs, not both")
        if self.is_synthetic and self.val_epochs:
            raise InputError("synthetic data has no epochs: give --val-every")
        if self.is_synthetic and not (self.steps or self.samples):
            raise InputError("synthetic data has no epochs: give --steps")
        if self.fsdp and self.optimizer == "adamw8bit":
            raise InputError(
                "--fsdp does not work with --optimizer adamw8bit, whose blocks of 256 values it would cut. "
                "Use adamw: sharding already divides its memory."
            )
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] or self.crop_ratio[0] > self.crop_ratio[1]:
            raise InputError("--crop-scale and --crop-ratio each take a least value above 0 and then a greatest")

    @property
    def metrics_address(self) -> tuple[str, int]:
        """The host is empty if none was given."""
        host, _, port = str(self.metrics_port or 0).rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def is_synthetic(self) -> bool:
        return tuple(self.train_data) == (SYNTHETIC,)
