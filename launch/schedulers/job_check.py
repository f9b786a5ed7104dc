"""What can be known to be wrong with a training job before it is queued. Nothing is downloaded or indexed."""

import logging
import os

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.index.catalogue import report_problems
from dali_pipe.sources.class_lists import IMAGENET
from dali_pipe.sources.discover import discover
from dali_pipe.sources.sets import single_sources
from dali_pipe.storage import fs
from launch.parsing.settings import SubmitSettings
from trainer.jobs.forecast import Cluster, forecast, lack_of_memory
from trainer.jobs.forking import check_same_fork
from trainer.jobs.resume import check_same_kind
from trainer.models.image_size import check_patch_fits
from trainer.models.open_clip.files import builtin_config, builtin_names
from trainer.models.registry import resolve_model
from trainer.models.spec import ModelSpec
from trainer.runtime.cards import memory_of
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import batch_sizes
from trainer.settings.validation_names import given_sets
from trainer.store.bucket import checkpoints_at
from trainer.store.checkpoint import find_checkpoint
from trainer.store.ownership import check_run_may_write
from trainer.store.run_folder import RunFolder

log = logging.getLogger("daliclip")


def check_job(config: TrainConfig, ranks: int | None) -> None:
    """`ranks` is None where the scheduler decides."""
    run = RunFolder(config.output)
    check_run_may_write(run.url or str(run.path))
    latest = (
        find_checkpoint(config.output) if (checkpoints_at(run.url) if run.url else any(run.checkpoints())) else None
    )
    if latest and config.resume_from:
        check_same_fork(config.resume_from, config.skip_batches, latest)
    checkpoint = latest or (find_checkpoint(config.resume_from) if config.resume_from else None)
    if checkpoint:
        check_same_kind(config, checkpoint, is_fork=not latest)
    else:
        _check_model(config)
    if ranks:
        batch_sizes(config, ranks, checkpoint.settings if checkpoint else None)
    sources = [*(() if config.is_synthetic else config.train_data), *given_sets(config.val_data, None)]
    sets = single_sources(sources)
    files = [place for entry in sets for name, place in entry.places.items() if name != "source"]
    problems = [problem for entry in sets for problem in discover(entry.source).problems]
    report_problems(problems + [f"{place}: no such file or folder" for place in files if not fs.stat(place)])


def check_memory(config: TrainConfig, settings: SubmitSettings) -> None:
    """For a model whose architecture and tokenizer are at hand. What else is wrong has its own checks."""
    memory_of(settings.gpu)
    name, place = str(config.model).replace("/", "-"), str(config.model).rpartition(":")[2]
    if os.path.isdir(place) or (name in builtin_names() and "tokenizer" not in str(builtin_config(name))):
        cluster = Cluster(settings.gpu, settings.nodes, settings.tasks_per_node or settings.gpus_per_node)
        try:
            figures = forecast(config, cluster, reads_data=False)
        except (InputError, StorageError, RuntimeError) as error:  # the last: a model that needs values to run
            log.info(f"the job's memory was not checked: {error}")
            return
        if not figures["fits"]:
            raise InputError(lack_of_memory(figures))


def _check_model(config: TrainConfig) -> None:
    name = config.model.replace("/", "-")
    scheme, _, place = config.model.partition(":")
    is_builtin = name in builtin_names() and not os.path.isdir(config.model)
    is_on_hub = (
        scheme in ("hf-hub", "timm")
        or fs.is_remote(config.model)
        or (scheme == "transformers" and not os.path.exists(place) and not place.startswith(("/", ".")))
    )
    files = {"--classes": None if config.classes == IMAGENET else config.classes, "--generator": config.generator}
    if is_builtin:
        _check_builtin(name, config)
    elif is_on_hub or isinstance(config.model, OwnCode):  # only the job may be able to reach it, or to build it
        files["--pretrained"] = config.pretrained
    else:
        check_patch_fits(resolve_model(config).spec)
    for flag, path in files.items():
        if path and not (fs.stat(path) if fs.is_remote(path) else os.path.isfile(path)):
            raise InputError(f"{flag} {path}: no such file")


def _check_builtin(name: str, config: TrainConfig) -> None:
    """Without resolving it, which would fetch its weights and perhaps its tokenizer."""
    if config.pretrained and not fs.stat(config.pretrained):
        import open_clip

        if not open_clip.get_pretrained_cfg(name, config.pretrained):
            tags = ", ".join(open_clip.list_pretrained_tags_by_model(name)) or "none"
            raise InputError(f"--pretrained {config.pretrained}: is no file, and {name} has these tags: {tags}")
    architecture = builtin_config(name)
    if "vision_cfg" in architecture and config.image_size:
        check_patch_fits(ModelSpec("open_clip", architecture, {"size": config.image_size}))
