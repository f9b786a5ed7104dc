"""Every setting of a training run. Flags and YAML keys are made from these fields. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from dali_pipe.errors import InputError
from trainer.settings import conditions as when
from trainer.settings.conditions import (
    ADAM,
    AUGMENT,
    CONTRASTIVE,
    FP16,
    LORA,
    PERTURBATION,
    PROBE,
    REAL_DATA,
    SYNTHETIC,
    TRAINS_ENCODER,
    VALIDATION,
)
from trainer.settings.own_code import OwnCode
from trainer.settings.setting import (
    BELOW_ONE,
    NOT_NEGATIVE,
    POSITIVE,
    REQUIRED,
    SHARE,
    Needs,
    Range,
    changeable,
    check_settings,
    setting,
)

Tower = Literal["media", "text"]
_LOSSES = {
    "contrastive": ("clip", "siglip", "multi-positive", "py:NAME"),
    "probe": ("ce", "bce", "mse"),
    "perturbation": (),
}
_SEEDS = Range("0 or more and below 2**64", lambda value: 0 <= value < 2**64)


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """Reading data"""

    media_column: str | None = changeable(None, "the column with images or audio", needs=REAL_DATA)
    caption_column: str | None = changeable(
        None, "the column or JSON field with captions; commas join several", needs=REAL_DATA
    )
    label_column: str | None = changeable(None, "the column or JSON field with class labels", needs=REAL_DATA)
    separator: str | None = changeable(None, "a table's separator: one character, or 'tab'", needs=REAL_DATA)
    encoding: str | None = changeable(None, "the encoding of tables and caption files", needs=REAL_DATA)
    media_root: str | None = changeable(None, "the folder that a table's paths start from", needs=REAL_DATA)
    caption_template: str | None = changeable(
        None, "makes missing captions from labels, as in 'a photo of a {}.'", needs=REAL_DATA
    )
    max_pixels: int = setting(
        64_000_000, "larger images are refused from their header", POSITIVE, needs=REAL_DATA, idle=when.ON_AUDIO
    )
    index_dir: str | None = changeable(
        None, "the index cache (default: $DALICLIP_INDEX_DIR or ~/.cache/daliclip)", idle=when.NOTHING_INDEXED
    )


@dataclass(frozen=True, kw_only=True)
class AugmentationSettings:
    """Augmentation"""

    augment: bool = setting(True, "without it, training sees what evaluation sees", needs=REAL_DATA)
    crop_scale: tuple[float, ...] = setting(
        (0.9, 1.0),
        "the random crop's least and greatest share of the area",
        SHARE,
        count=2,
        needs=AUGMENT,
        idle=when.ON_AUDIO,
    )
    crop_ratio: tuple[float, ...] = setting(
        (3 / 4, 4 / 3), "its least and greatest width over height", POSITIVE, count=2, needs=AUGMENT, idle=when.ON_AUDIO
    )
    flip: float = setting(0.0, "the chance of a horizontal flip", SHARE, needs=AUGMENT, idle=when.ON_AUDIO)
    color_jitter: tuple[float, ...] = setting(
        (),
        "brightness, contrast, saturation and hue, as 0.4 0.4 0.4 0.1",
        SHARE,
        count=4,
        needs=AUGMENT,
        idle=(when.ON_AUDIO, when.NO_JITTER),
    )
    color_jitter_prob: float = setting(
        0.8,
        "the chance of colour jitter",
        SHARE,
        needs=Needs("--color-jitter", lambda c: c.color_jitter),
        idle=(when.ON_AUDIO, when.NO_JITTER),
    )
    grayscale: float = setting(0.0, "the chance of turning an image grey", SHARE, needs=AUGMENT, idle=when.ON_AUDIO)
    rotate: float = setting(0.0, "the greatest rotation, in degrees", NOT_NEGATIVE, needs=AUGMENT, idle=when.ON_AUDIO)
    interpolation: Literal["bicubic", "bilinear"] | None = setting(
        None, "the training resize filter (default: the model's)", needs=REAL_DATA, idle=when.ON_AUDIO
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings:
    """Devices and processes"""

    nproc: int | None = changeable(None, "processes to start on this node, one per GPU", POSITIVE)
    device: Literal["auto", "cuda", "cpu"] = changeable("auto", "auto takes a GPU where there is one")
    precision: Literal["auto", "bf16", "fp16", "tf32", "fp32"] = changeable(
        "auto", "auto is bf16 on a GPU (fp16 before Ampere) and fp32 on a CPU", idle=when.TF32_ON_CPU
    )
    decode_threads: int | None = changeable(
        None, "DALI's threads on each rank (default: its share of the cores)", POSITIVE, needs=REAL_DATA
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model"""

    model: OwnCode | str = setting(
        REQUIRED,
        "an open_clip name, local-dir:PATH, hf-hub:ID, RWKV-CLIP-B-32, transformers:ID, a run folder or your own code",
    )
    pretrained: str | None = setting(None, "an open_clip tag, a file of weights, or the new place of a LoRA run's base")
    image_size: int | None = setting(None, "another input size; a pretrained position table is resized", POSITIVE)
    context_length: int | None = setting(
        None, "another caption length; a pretrained position table is resized", POSITIVE
    )
    audio_fill: Literal["pad", "repeatpad", "repeat"] | None = setting(
        None, "how a short clip is brought to length (default: the model's)"
    )
    trust_code: bool = changeable(False, "import the py: code that a run folder names")

    def __post_init__(self) -> None:
        check_settings(self)


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """The job"""

    train_data: tuple[str, ...] = changeable(REQUIRED, "files, folders, globs, brace patterns or URLs, or 'synthetic'")
    output: str = changeable(REQUIRED, "the run folder; the same command resumes from it")
    task: Literal["contrastive", "probe", "perturbation"] | OwnCode = setting("contrastive", "what to train")
    loss: Literal["clip", "siglip", "multi-positive", "ce", "bce", "mse"] | OwnCode | None = setting(
        None, "default: clip; siglip for a model with a logit bias; bce for a probe", idle=when.NO_GROUPS
    )
    train_weights: tuple[float, ...] = setting(
        (), "each source's share of the draws (default: its size)", POSITIVE, needs=REAL_DATA, idle=when.ONE_SOURCE
    )
    batch_size: int | Literal["auto"] | None = changeable(
        None,
        "samples on one device at a time, or auto (default: its whole share, or 64); it shapes batch norm, mixup "
        "and the perturbation loss",
        POSITIVE,
    )
    global_batch_size: int | None = setting(
        None, "samples per step, all contrasted with each other (default: batch size x ranks)", POSITIVE
    )
    steps: int | None = setting(None, "the length of the run", POSITIVE)
    epochs: float | None = changeable(
        None, "its length in passes over the data (default: 32)", POSITIVE, needs=REAL_DATA
    )
    seed: int = setting(0, "decides initial weights, order, augmentation and dropout", _SEEDS)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimizer and schedule"""

    optimizer: Literal["adamw", "adam", "sgd", "adamw8bit"] = setting(
        "adamw", "adamw8bit keeps its moments in a quarter of the memory"
    )
    lr: float | None = setting(
        None,
        "the peak learning rate (default: 5e-4; 1e-5 from pretrained weights; 1e-4 for LoRA)",
        POSITIVE,
        idle=when.no_tensor_takes(None, "lr"),
    )
    weight_decay: float | None = setting(
        None,
        "default: 0.2 for AdamW, 0.01 with LoRA, else 0",
        NOT_NEGATIVE,
        idle=when.no_tensor_takes(None, "weight_decay"),
    )
    decay_all: bool = setting(False, "also decay norms, biases, positions and the logit scale", idle=when.NO_DECAY)
    betas: tuple[float, ...] = setting((0.9, 0.98), "Adam's two averaging rates", BELOW_ONE, count=2, needs=ADAM)
    eps: float = setting(1e-6, "Adam's epsilon", POSITIVE, needs=ADAM)
    momentum: float = setting(
        0.9,
        "SGD's momentum",
        BELOW_ONE,
        needs=Needs("--optimizer sgd", lambda c: c.optimizer == "sgd"),
        idle=when.CYCLED_MOMENTUM,
    )
    grad_clip: float = setting(1.0, "the greatest global gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    schedule: Literal["onecycle", "cosine", "linear", "constant", "restarts"] = setting(
        "onecycle", "how the learning rate moves"
    )
    warmup: float = setting(0.1, "steps of warm-up or, below 1, their share of the run", NOT_NEGATIVE)
    cooldown: float = setting(
        0.0,
        "steps, or the share, of a linear fall to 0 at the end",
        NOT_NEGATIVE,
        needs=when.needs_schedule("constant"),
    )
    restart_every: int = setting(5000, "steps in each cosine", POSITIVE, needs=when.needs_schedule("restarts"))
    cycle_momentum: bool = setting(
        False, "move beta 1 or the momentum from 0.95 to 0.85 and back", needs=when.needs_schedule("onecycle")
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
    freeze_after_epochs: float = setting(
        0.0,
        "train everything for this long before freezing",
        NOT_NEGATIVE,
        needs=Needs(
            "a --freeze flag, contrastive training on real data, and no --fsdp",
            lambda c: (
                (c.freeze or c.freeze_media_blocks or c.freeze_text_blocks)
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
    )
    text_lr: float | None = setting(
        None, "the text tower's learning rate", POSITIVE, needs=CONTRASTIVE, idle=when.no_tensor_takes("text", "lr")
    )
    new_lr: float | None = setting(
        None,
        "the learning rate of what pretrained weights lack: adapters, heads, a logit bias",
        POSITIVE,
        idle=when.no_tensor_takes("new", "lr"),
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
    lora_rank: int = setting(0, "train LoRA adapters of this rank, and nothing else", NOT_NEGATIVE, needs=CONTRASTIVE)
    lora_alpha: float | None = setting(
        None, "adapters are scaled by alpha / rank (default: twice the rank)", POSITIVE, needs=LORA
    )
    lora_dropout: float = setting(0.0, "dropout on the adapters' input", BELOW_ONE, needs=LORA)
    lora_targets: tuple[str, ...] = setting(
        (), "names of the linear layers to adapt (default: attention's)", needs=LORA
    )


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    """Probes and the perturbation generator"""

    classes: str | None = setting(None, "a JSON or text file of class names (default: the data's labels)", needs=PROBE)
    head: Literal["linear", "mlp"] = setting("linear", "the probe's classifier", needs=PROBE)
    head_activation: Literal["relu", "elu", "prelu", "softmax", "sigmoid"] | None = setting(
        None, "applied to its output", needs=PROBE
    )
    normalize_features: bool = setting(False, "probe unit-length embeddings", needs=PROBE)
    mixup: float = setting(
        0.0, "mix inputs and labels by Beta(X, X); LAION uses 0.5", NOT_NEGATIVE, needs=PROBE, idle=when.NOTHING_TO_MIX
    )
    generator: str | None = setting(None, "start from this AnyAttack checkpoint", needs=PERTURBATION)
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
class SpeedSettings:
    """Speed and memory"""

    compile: bool | None = changeable(None, "compile the towers and the loss (default: on a GPU)")
    cuda_graphs: bool = changeable(
        False,
        "replay the compiled towers as CUDA graphs",
        needs=Needs("--compile on a GPU", lambda c: c.compile is not False and c.device != "cpu"),
        idle=when.ON_CPU,
    )
    activation_checkpointing: bool = changeable(
        False, "recompute each block in the backward pass, to save memory", idle=when.FROZEN_PROBE
    )
    fsdp: bool = changeable(False, "shard weights, gradients and optimizer state over the ranks", idle=when.ONE_RANK)
    bf16_gradients: bool = setting(False, "exchange gradients in bf16, which rounds them", idle=when.ONE_RANK)
    float8: bool = setting(
        False,
        "round the blocks' matrix products to float8 (Ada, Hopper or later; a CPU imitates it)",
        needs=Needs("--task contrastive and no LoRA", lambda c: CONTRASTIVE.holds(c) and not c.lora_rank),
    )
    prefetch: int = changeable(3, "decoded batches kept ready, up to 512 MiB", POSITIVE, needs=REAL_DATA)
    hardware_decoder_share: float | None = changeable(
        None,
        "the share of JPEGs for the GPU's fixed decoder (default: by the threads)",
        SHARE,
        needs=Needs("real data on a GPU", lambda c: REAL_DATA.holds(c) and c.device != "cpu"),
        idle=(when.ON_CPU, when.ON_AUDIO),
    )
    read_buffer_gb: float = changeable(
        2.0, "memory on each rank for blocks that were read ahead", POSITIVE, needs=REAL_DATA
    )


@dataclass(frozen=True, kw_only=True)
class WatchingSettings:
    """Logs and validation"""

    log_every: int = changeable(10, "steps between log lines", POSITIVE)
    val_data: tuple[str, ...] = changeable((), "validation sets, each as SRC or NAME=SRC")
    val_every: int = changeable(1000, "steps between validations", POSITIVE, needs=VALIDATION)
    template: tuple[str, ...] = changeable(
        (), "zero-shot prompts, with {} for the class", needs=VALIDATION, idle=(when.NO_PROMPTS, when.NO_LABELS)
    )
    tensorboard: bool = changeable(True, "write RUN/tensorboard")
    wandb_project: str | None = changeable(None, "also log to this Weights & Biases project")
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
    checkpoint_minutes: float = changeable(30.0, "the longest time between checkpoints", POSITIVE)
    keep_last: int = changeable(3, "recent checkpoints to keep", POSITIVE)
    keep_every: int | None = changeable(
        None,
        "save at multiples of this step, and keep those for good",
        POSITIVE,
        idle=when.beyond_last_step("keep_every"),
    )
    keep_best: int = changeable(1, "checkpoints to keep for their validation score", NOT_NEGATIVE, needs=VALIDATION)
    best_metric: str | None = changeable(
        None,
        "that score, as METRIC or SET/METRIC (default: the first set's loss, or top1 for class folders)",
        needs=VALIDATION,
    )
    resume_from: str | None = changeable(None, "start a new --output from another run's checkpoint, with all its state")
    skip_batches: int = changeable(
        0,
        "global batches to pass over at that point",
        NOT_NEGATIVE,
        needs=Needs("--resume-from", lambda c: c.resume_from),
    )
    allow_change: tuple[str, ...] = changeable(
        (), "settings that may differ from the checkpoint's, as in: lr train_data", idle=when.NO_CHECKPOINT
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
    max_bad_share: float = changeable(0.1, "a greater share of unusable samples stops the run", SHARE, needs=REAL_DATA)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    JobSettings,
    ModelSettings,
    OptimizerSettings,
    SourceSettings,
    AugmentationSettings,
    TuningSettings,
    TaskSettings,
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
        if self.loss and self.task in _LOSSES:
            losses = _LOSSES[self.task]
            if ("py:NAME" if isinstance(self.loss, OwnCode) else self.loss) not in losses:
                raise InputError(
                    f"--loss {self.loss} is not for --task {self.task}, which takes {', '.join(losses) or 'none'}"
                )
        if self.steps and self.epochs:
            raise InputError("give --steps or --epochs, not both")
        if self.is_synthetic and not self.steps:
            raise InputError("synthetic data has no epochs: give --steps")
        if self.fsdp and self.optimizer == "adamw8bit":
            raise InputError("--fsdp does not work with --optimizer adamw8bit; sharding already divides its memory")
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] or self.crop_ratio[0] > self.crop_ratio[1]:
            raise InputError("--crop-scale and --crop-ratio each take a least value above 0 and then a greatest")

    @property
    def is_synthetic(self) -> bool:
        return tuple(self.train_data) == (SYNTHETIC,)
