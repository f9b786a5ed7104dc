"""Submitting jobs to a cluster."""

from dali_pipe.base.errors import InputError
from dali_pipe.storage import credentials
from launch.parsing.arguments import parse
from launch.parsing.recipe_files import find_yaml, is_settings_file
from launch.parsing.settings import SubmitSettings
from launch.schedulers import kubernetes, slurm
from trainer.settings.config import TrainConfig


def _refuse_secrets(arguments: list[str], config: TrainConfig) -> None:
    """A job's script or manifest, and its copy of the settings file, are stored as they are."""
    written = [
        *arguments,
        find_yaml(arguments[0]).read_text(errors="replace") if is_settings_file(arguments[0]) else "",
    ]
    prose = {config.where, config.caption_template, *config.template}
    if any(credentials.redacted(text) != text for text in written if text not in prose):
        raise InputError(
            "a URL holds credentials or a query, which would be stored with the job. Give it without them, and put "
            f"the whole URL in the environment variable {credentials.VARIABLE}; on Kubernetes, in a --secret."
        )


def run_submit(settings: SubmitSettings, arguments: list[str]) -> None:
    arguments = arguments[1:] if arguments[:1] == ["train"] else arguments
    if not arguments:
        raise InputError("put the arguments of `daliclip train` after --")
    config = parse("train", TrainConfig, arguments)
    _refuse_secrets(arguments, config)
    if config.nproc or config.nodes:
        raise InputError(
            f"{'--nproc' if config.nproc else '--nodes'} has no effect here: the scheduler starts the ranks. "
            "Give submit --nodes, and --gpus-per-node or --tasks-per-node."
        )
    if settings.gpus_per_node and config.device == "auto":  # a node with a broken driver must not train on its CPUs
        at = 0 if arguments[0].startswith("-") else 1  # a settings file stays first
        arguments = [*arguments[:at], "--device", "cuda", *arguments[at:]]
    if settings.gpus_per_node and config.device != "cpu":
        from launch.schedulers.job_check import check_memory  # imports torch

        check_memory(config, settings)
    (kubernetes if settings.scheduler == "kubernetes" else slurm).submit(settings, arguments, config)
