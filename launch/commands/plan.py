"""daliclip plan."""

import json
from typing import Any

from launch.parsing.settings import PlanSettings
from trainer.jobs.forecast import Cluster, forecast, lack_of_memory, with_rates

# A line is shown if the forecast has the figure that it stands under.
_LINES = {
    "steps": "{steps:,} steps of {global_batch_size:,} samples, {batch_size:,} at a time on each of {ranks} GPU(s)",
    "samples": "data: {about}{samples:,} samples{unselected}, with captions of {caption_tokens:.0f} tokens",
    "flops": "work: {samples_seen:,} samples seen, {parameters:,} parameters, {flops:.3g} FLOPs",
    "memory_gb": "memory on each GPU: about {memory_gb:.1f} GiB of {gpu_memory_gb:.0f} ({gpu}), keeping "
    "{activations_kept:.0%} of the activations, and at most {loader_memory_gb:.1f} GiB for the loader",
    "batch_that_fits": "a batch of {batch_that_fits:,} fits with room to spare and nothing recomputed",
    "checkpoint_gb": "each checkpoint: {checkpoint_gb:.3g} GiB",
    "cache_gb": "cache: about {cache_gb:.3g} GiB",
    "read_mb_per_s": "storage must deliver {read_mb_per_s:,.0f} MB/s",
    "most_read_mb_per_s": "storage must deliver less than {most_read_mb_per_s:,.0f} MB/s, the rate at the cards' peak",
    "estimated_hours": "an estimate: {estimated_hours:,.1f} hours at {samples_per_s:,.0f} samples/s",
}


def _described(figures: dict[str, Any]) -> list[str]:
    words = {"about": "about " * figures.get("is_extrapolated", False)}
    words["unselected"] = " before any selection" * figures.get("is_selection_ignored", False)
    lines = [line.format(**figures, **words) for name, line in _LINES.items() if name in figures]
    lines += [] if "estimated_hours" in figures else ["for hours, give a measured --samples-per-second"]
    return lines + ([] if figures["fits"] else [f"It does not fit: {lack_of_memory(figures)}"])


def run_plan(settings: PlanSettings) -> None:
    figures = forecast(settings, Cluster(settings.gpu, settings.nodes or 1, settings.nproc or 1))
    figures = with_rates(figures, settings, settings.samples_per_second)
    print(json.dumps(figures) if settings.json else "\n".join(_described(figures)))
