"""When settings act: what they need of each other, and the situations in which they are idle. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.settings.own_code import OwnCode
from trainer.settings.setting import Idle, Needs

SYNTHETIC = "synthetic"


def needs_task(name: str) -> Needs:
    """A user's own task is checked again, as the built-in one that it extends, once it is imported."""
    return Needs(f"--task {name}", lambda c: c.task == name or isinstance(c.task, OwnCode))


REAL_DATA = Needs("real data", lambda c: tuple(getattr(c, "train_data", ())) != (SYNTHETIC,))
AUGMENT = Needs("--augment on real data", lambda c: c.augment and REAL_DATA.holds(c))
ADAM = Needs("an Adam --optimizer", lambda c: c.optimizer != "sgd")
FP16 = Needs("--precision fp16 or auto", lambda c: c.precision in ("fp16", "auto"))
MOMENTUM = Needs("--optimizer sgd or muon", lambda c: c.optimizer in ("sgd", "muon"))
TEACHER = Needs("--teacher", lambda c: c.teacher)
NODES = Needs("--nodes", lambda c: c.nodes)
LORA = Needs("--lora-rank", lambda c: c.lora_rank)
VALIDATION = Needs("--val-data or --val-split", lambda c: c.val_data or c.val_split)
CONTRASTIVE, PROBE, PERTURBATION = map(needs_task, ("contrastive", "probe", "perturbation"))
TRAINS_ENCODER = Needs("a task that trains the encoder", lambda c: c.task != "perturbation")


def only_freezing_of(tower: str) -> Needs:
    trains = TRAINS_ENCODER if tower == "media" else CONTRASTIVE
    return Needs(
        f"a {tower} tower that trains, and that no other flag freezes",
        lambda c: trains.holds(c) and tower not in c.freeze and not getattr(c, f"freeze_{tower}_blocks"),
    )


def needs_schedule(name: str) -> Needs:
    return Needs(f"--schedule {name}", lambda c: c.schedule == name)


@dataclass(frozen=True)
class Situation:
    """What is known only once a run is assembled."""

    config: Any  # the settled `TrainConfig`
    on_gpu: bool
    precision: str
    ranks: int
    task: str  # the built-in one, or the one that the user's extends
    modality: str
    samples: int
    sources: int
    has_checkpoint: bool
    schedule_start: int
    synced_batch_norms: int
    trains_blocks: bool
    early_steps: int
    # For the tensors that train, and for those of them that decay: the prefixes that `Task.roles` gives.
    roles: dict[str, set[tuple[str, ...]]]
    # These read data, so they are asked only if a setting depends on them.
    has_groups: Callable[[], bool]
    has_validation_labels: Callable[[], bool]

    def uses(self, role: str | None, setting: str) -> bool:
        """Whether any tensor takes its `lr` or `weight_decay` from this role's flag, or for None the general one."""
        return role in {
            next((prefix for prefix in roles if getattr(self.config, f"{prefix}_{setting}") is not None), None)
            for roles in self.roles[setting]
        }


def no_tensor_takes(role: str | None, setting: str) -> Idle:
    return Idle(
        "each parameter that it covers is frozen, "
        + ("is not decayed, " if setting == "weight_decay" else "")
        + "or has a more specific flag",
        lambda s: not s.uses(role, setting),
    )


def whole_tower_frozen(tower: str) -> Idle:
    return Idle(f"--freeze {tower} holds the whole tower", lambda s: tower in s.config.freeze)


def beyond_last_step(name: str) -> Idle:
    return Idle("the run ends before that step", lambda s: getattr(s.config, name) > s.config.steps)


ON_CPU = Idle("this run is on the CPU", lambda s: not s.on_gpu)
TF32_ON_CPU = Idle("a CPU has no TF32, and computes in fp32", lambda s: s.precision == "tf32" and not s.on_gpu)
NOT_FP16 = Idle("only fp16 scales the loss, and auto chose another precision", lambda s: s.precision != "fp16")
ONE_RANK = Idle("there is only one rank", lambda s: s.ranks == 1)
NO_BATCH_NORM = Idle("no batch norm that trains here can be synchronised", lambda s: not s.synced_batch_norms)
ON_AUDIO = Idle("this is an audio model", lambda s: s.modality == "audio")
NO_JITTER = Idle(
    "the chance or the amount of jitter is 0",
    lambda s: not (s.config.color_jitter_prob and any(s.config.color_jitter)),
)
NOTHING_INDEXED = Idle("synthetic data has no index", lambda s: not s.sources and not s.config.val_data)
ONE_SOURCE = Idle("there is only one source", lambda s: s.sources == 1)
NO_GROUPS = Idle(
    "no samples were found that share an image or a pair id, so multi-positive is the clip loss",
    lambda s: s.config.loss == "multi-positive" and not s.has_groups(),
)
NO_DECAY = Idle(
    "every weight decay is 0",
    lambda s: not any(getattr(s.config, f"{prefix}weight_decay") for prefix in ("", "media_", "text_", "new_")),
)
CYCLED_MOMENTUM = Idle("--cycle-momentum sets it", lambda s: s.config.cycle_momentum)
PROBE_HAS_NO_TEXT = Idle(
    "a probe never trains the text tower. To hold the encoder, give --freeze media",
    lambda s: s.task == "probe" and "media" not in s.config.freeze,
)
FROZEN_PROBE = Idle(
    "a frozen probe has no backward pass through the encoder",
    lambda s: s.task == "probe" and "media" in s.config.freeze,
)
NEVER_FREEZES = Idle(
    "the run ends before then, so nothing is ever frozen",
    lambda s: s.config.freeze_after_epochs * s.samples > (s.config.steps - 1) * s.config.global_batch_size,
)
NOTHING_TO_MIX = Idle("a sample is mixed with another of its --batch-size of 1", lambda s: s.config.batch_size == 1)
ONE_TEMPERATURE = Idle("the two temperatures are equal", lambda s: len(set(s.config.temperature)) == 1)
NO_PROMPTS = Idle("only --task contrastive classifies with prompts", lambda s: s.task != "contrastive")
NO_LABELS = Idle("no validation set has labels (see --label-column)", lambda s: not s.has_validation_labels())
NO_CHECKPOINT = Idle("there is no checkpoint to carry on from yet", lambda s: not s.has_checkpoint)
SAME_SCHEDULE = Idle("the schedule's settings are those of the checkpoint", lambda s: not s.schedule_start)
NOTHING_NEW = Idle("no new parameter trains", lambda s: not any("new" in roles for roles in s.roles["lr"]))
NO_BLOCK_TRAINS = Idle("no block of a tower trains", lambda s: not s.trains_blocks)
SAME_SIZE = Idle("that is the model's own size, or the run is too short", lambda s: not s.early_steps)
