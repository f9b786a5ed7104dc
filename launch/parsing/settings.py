"""The settings of the commands other than `train`. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from dali_pipe.base.errors import InputError
from trainer.settings.config import AugmentationSettings, SourceSettings, TrainConfig
from trainer.settings.conversion import Source
from trainer.settings.data import DocumentSettings, SelectionSettings
from trainer.settings.passes import PassSettings, WidthSettings
from trainer.settings.setting import NOT_NEGATIVE, POSITIVE, REQUIRED, SHARE, Needs, Range, flag, setting

_GPU = "the card: H100, H200, B200, A100, A100-40, L40S, V100, or its memory in GiB"
_SLURM = Needs("--scheduler slurm", lambda c: c.scheduler == "slurm")
_KUBERNETES = Needs("--scheduler kubernetes", lambda c: c.scheduler == "kubernetes")


@dataclass(frozen=True, kw_only=True)
class DemoSettings:
    """Draw a small data set, train on it, and show what the model learned."""

    output: str = setting("runs/demo", "the run folder", is_path=True)
    steps: int = setting(1000, "the length of the run", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class DataCommand(SourceSettings):
    """The data"""

    source: tuple[Source, ...] = setting(REQUIRED, "files, folders, globs, brace patterns or URLs")
    model: str = setting("ViT-B-32", "the model whose tokenizer and preprocessing apply")
    context_length: int | None = setting(None, "another caption length, if training will use one", POSITIVE)
    trust_code: bool = setting(False, "import the py: code that a run folder names")


@dataclass(frozen=True, kw_only=True)
class InspectSettings(DataCommand, SelectionSettings, AugmentationSettings):
    """Decode a source, and report its counts, sizes, caption lengths and problems."""

    jsonl: bool = setting(False, "print a line for each usable sample, and the summary to standard error")
    sheet: str | None = setting(None, "write a picture of augmented samples to this PNG file", writes="picture")
    limit: int | None = setting(None, "decode only the first so many samples", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class IndexSettings(DataCommand):
    """Index and tokenize a source ahead of training. An interrupted call carries on where it was."""

    workers: int | None = setting(None, "processes (default: one per core)", POSITIVE)
    part: str | None = setting(None, "I/N: index only the Ith of N shares of the files, counting from 0")

    def __post_init__(self) -> None:
        if given := [
            name for name in ("max_pixels", "pixel_range") if getattr(self, name) != getattr(SourceSettings, name)
        ]:
            raise InputError(f"{flag(given[0])} has no effect: `index` decodes nothing. Give it to `train` or `pack`.")


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """List what the index cache holds, by source and age."""

    index_dir: str | None = setting(None, "the cache (default: $DALICLIP_INDEX_DIR or ~/.cache/daliclip)", is_path=True)
    prune: bool = setting(False, "remove what no live job uses")


@dataclass(frozen=True, kw_only=True)
class PackSettings(DataCommand, SelectionSettings):
    """Write a source as validated, pre-tokenized WebDataset shards. An interrupted call carries on where it was."""

    output: str = setting(REQUIRED, "the folder for the shards", is_path=True)
    shard_size: int = setting(10_000, "samples per shard", POSITIVE)
    shorter_side: int | None = setting(None, "downsize larger images to this, as JPEG", POSITIVE)
    quality: int = setting(
        90,
        "their JPEG quality",
        Range("from 1 to 100", lambda value: 1 <= value <= 100),
        needs=Needs("--shorter-side", lambda c: c.shorter_side),
    )
    workers: int | None = setting(None, "processes (default: one per core)", POSITIVE)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings(PassSettings, DocumentSettings, WidthSettings):
    """Write the embeddings of a whole source, in its order."""

    output: str = setting(
        REQUIRED,
        "an .npz file; a name without a suffix is a folder, in which each rank writes parts",
        writes="embeddings",
        is_path=True,
    )
    max_bad_share: float = setting(0.5, "refuse a set with a greater share of unusable samples", SHARE)


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Write a model's weights for another library, reload them there, and check the embeddings."""

    run: str = setting(
        REQUIRED, "a run folder (its latest checkpoint), RUN/best, or anything else that --model takes", is_path=True
    )
    format: Literal["open_clip", "transformers", "peft", "rwkv", "safetensors", "onnx"] = setting(
        REQUIRED, "peft keeps LoRA adapters apart; the others merge them. safetensors is for a py: model"
    )
    output: str = setting(REQUIRED, "a new folder", is_path=True)
    ema: bool = setting(True, "use the averaged weights, if the run has them")
    pretrained: str | None = setting(None, "as train's; for a LoRA run, where its base is now", is_path=True)
    dim: int | None = setting(
        None, "use the first so many dimensions", POSITIVE, needs=Needs("--format onnx", lambda c: c.format == "onnx")
    )
    repository: str | None = setting(
        None,
        "OWNER/NAME on the Hugging Face hub, where the folder will be published",
        needs=Needs("--format transformers or open_clip", lambda c: c.format in ("transformers", "open_clip")),
    )
    trust_code: bool = setting(False, "import the py: code that the run names")


@dataclass(frozen=True, kw_only=True)
class StatusSettings:
    """Show runs' steps, speed, best score and checkpoints, and whether their jobs are alive."""

    run: tuple[str, ...] = setting(REQUIRED, "run folders, or a folder of them", is_path=True)
    json: bool = setting(False, "print a JSON object, or for several runs a list")
    plot: str | None = setting(None, "draw their curves against steps and hours into this PNG file", writes="picture")
    metric: str | None = setting(
        None, "the validation score to draw (default: what chooses the best)", needs=Needs("--plot", lambda c: c.plot)
    )


@dataclass(frozen=True, kw_only=True)
class FromOpenClipSettings:
    """Print our command for one of open_clip's, and what differs: daliclip from-open-clip -- <its command>"""


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings:
    """Time daliclip and open_clip side by side on this machine, and write one file to attach to a report."""

    output: str = setting(
        "daliclip-benchmark.md",
        "the report; a name without a suffix is a folder, with JSON and a plot",
        writes="report",
    )
    measures: tuple[str, ...] = setting(
        (), "benchmarks by name, or all (default: a short list; for a folder, a longer)"
    )
    captions: str | None = setting(None, "also time the ViT-B-32 step on this source's captions")
    rounds: int = setting(3, "turns that each side takes", POSITIVE)
    compile: bool | None = setting(None, "open_clip also, or only, with its compiler (default: on a GPU)")
    data: str | None = setting(None, "WebDataset shards with .jpg and .txt (default: made up)")
    minutes: float | None = setting(None, "stop after this long (default: 7.5 for the short list)", POSITIVE)
    device: Literal["auto", "cuda", "cpu"] = setting("auto", "auto takes a GPU where there is one")


@dataclass(frozen=True, kw_only=True)
class BottleneckSettings(TrainConfig):
    """Say whether a job is bound by storage, decoding, the model or communication. Takes the arguments of `train`."""

    output: str = setting("", "accepted, so that a training command can be pasted; nothing is written", is_path=True)
    seconds: float = setting(5.0, "how long to time each stage", POSITIVE)

    def __post_init__(self) -> None:
        if not (self.steps or self.epochs or self.samples):  # the run's length does not matter here
            object.__setattr__(self, "steps", 1000)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class PlanSettings(TrainConfig):
    """Say what a run will need, without a GPU. Takes the arguments of `train`."""

    train_data: tuple[Source, ...] = setting((), "if it is at hand. Of many large files, only the first is read")
    output: str = setting("", "the run folder, if it has begun; nothing is written", is_path=True)
    gpu: str = setting("H100", _GPU)
    samples_per_second: float | None = setting(None, "one GPU's measured rate, for the hours", POSITIVE)
    json: bool = setting(False, "print a JSON object")

    def __post_init__(self) -> None:
        if not (self.train_data or self.steps or self.samples):
            raise InputError("without --train-data there are no epochs: give --samples or --steps")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class SubmitSettings:
    """Send a training run to SLURM or Kubernetes: daliclip submit [options] -- <train arguments>"""

    scheduler: Literal["slurm", "kubernetes"] = setting("slurm", "where it runs")
    nodes: int = setting(1, "nodes", POSITIVE)
    gpus_per_node: int = setting(8, "GPUs on each; 0 trains on CPUs", NOT_NEGATIVE)
    gpu: str = setting(
        "H100", f"{_GPU}; a job that cannot fit is refused", needs=Needs("GPUs", lambda c: c.gpus_per_node)
    )
    tasks_per_node: int | None = setting(None, "ranks on each (default: one per GPU)", POSITIVE)
    cpus_per_task: int | None = setting(None, "cores for each rank (default: 8 with GPUs, else 1)", POSITIVE)
    job_name: str | None = setting(None, "default: the run folder's name, on Kubernetes with a hash of its place")
    signal_seconds: int = setting(180, "time to save: before SLURM's limit, or a pod's grace period", POSITIVE)
    dry_run: bool = setting(False, "print the script or the manifests, and write and submit nothing")
    time: str = setting("24:00:00", "SLURM: the time limit of one allocation", needs=_SLURM)
    partition: str | None = setting(None, "SLURM: the partition", needs=_SLURM)
    account: str | None = setting(None, "SLURM: the account", needs=_SLURM)
    sbatch: tuple[str, ...] = setting(
        (), "SLURM: more options without their dashes, as in: mem=0 qos=long", needs=_SLURM
    )
    setup: tuple[str, ...] = setting(
        (), "SLURM: shell lines to run first, as in 'module load cuda'", needs=_SLURM, is_prose=True
    )
    max_idle_requeues: int = setting(
        3, "SLURM: requeues in a row that bring no new checkpoint", NOT_NEGATIVE, needs=_SLURM
    )
    snapshot: bool = setting(False, "SLURM: run from a copy of daliclip's code, safe from later edits", needs=_SLURM)
    image: str | None = setting(None, "Kubernetes: the container image", needs=_KUBERNETES)
    namespace: str | None = setting(None, "Kubernetes: the namespace (default: kubectl's)", needs=_KUBERNETES)
    secret: tuple[str, ...] = setting(
        (), "Kubernetes: secrets whose keys become environment variables", needs=_KUBERNETES
    )
    volume: tuple[str, ...] = setting(
        (), "Kubernetes: persistent volume claims, each as CLAIM:/PATH", needs=_KUBERNETES
    )
    service_account: str | None = setting(None, "Kubernetes: the pods' service account", needs=_KUBERNETES)
    toleration: tuple[str, ...] = setting(
        (), "Kubernetes: taints to tolerate, each as KEY[=VALUE][:EFFECT]", needs=_KUBERNETES
    )
    ephemeral_storage: str | None = setting(
        None, "Kubernetes: the disk that each pod asks for, as 200Gi, for its cache and checkpoints", needs=_KUBERNETES
    )


@dataclass(frozen=True, kw_only=True)
class DoctorSettings:
    """Check the driver, DALI, decoding and collectives, and say what to fix."""

    nproc: int | None = setting(None, "ranks for the collectives (default: one per GPU, or 2)", POSITIVE)
    device = "any"  # no flag: a GPU that torch cannot see is a finding, and the other checks go on
