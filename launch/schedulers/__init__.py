"""Submitting jobs to a cluster."""

from dali_pipe.errors import InputError
from launch.arguments import parse
from launch.schedulers import kubernetes, slurm
from launch.settings import SubmitSettings
from trainer.settings.config import TrainConfig


def run_submit(settings: SubmitSettings, arguments: list[str]) -> None:
    arguments = arguments[1:] if arguments[:1] == ["train"] else arguments
    if not arguments:
        raise InputError("put the arguments of `daliclip train` after --")
    config = parse("train", TrainConfig, arguments)
    if config.nproc or config.nodes:
        raise InputError(
            f"{'--nproc' if config.nproc else '--nodes'} has no effect here: the scheduler starts the ranks. "
            "Give submit --nodes, and --gpus-per-node or --tasks-per-node."
        )
    if settings.gpus_per_node and config.device == "auto":  # a node with a broken driver must not train on its CPUs
        at = 0 if arguments[0].startswith("-") else 1  # a settings file stays first
        arguments = [*arguments[:at], "--device", "cuda", *arguments[at:]]
    (kubernetes if settings.scheduler == "kubernetes" else slurm).submit(settings, arguments, config)
