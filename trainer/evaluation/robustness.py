"""A model's scores on clean images, under a generator's noise, and under random noise of the same bound."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import permute
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.tools.sheet import Tile, draw_sheet
from trainer.evaluation.embedded import Embedded, scored_samples
from trainer.evaluation.embedding import embed_media, gather_rows
from trainer.evaluation.pairs import score_embeddings
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.loss import Term
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec

_EXAMPLES = 6


class Pixels(nn.Module):
    """Between a model's normalised input and pixels from 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        transform = ImageTransform(**spec.preprocess)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(getattr(transform, name)).float().view(3, 1, 1), persistent=False)

    def restore(self, normalised: Tensor) -> Tensor:
        return (normalised * self.std + self.mean).clamp(0, 1)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def _targets(count: int) -> np.ndarray:
    """Each image's target: the next one round a fixed shuffled ring, so never itself."""
    ring = permute(np.arange(count), count, np.zeros(count, np.uint64))
    return np.roll(ring, -1)[np.argsort(ring)]


def _random_signs(numbers: np.ndarray, like: Tensor) -> Tensor:
    drawn = [np.random.default_rng(number).integers(0, 2, like.shape[1:], np.int8) for number in numbers]
    return 2 * torch.from_numpy(np.stack(drawn)).to(like) - 1


@torch.no_grad()
def evaluate_robustness(
    victim: Encoder,
    source: Encoder,
    noise_for: Callable[[Tensor], Tensor],
    bound: float,
    evaluation: Evaluation,
    loss: Term | None,
) -> Report:
    """`source` is the encoder whose embeddings the generator takes, and `loss` is the victim's contrastive loss."""
    if victim.spec.preprocess.get("max_patches"):
        raise InputError("--generator makes noise for squares, and this model keeps aspect ratios")
    if victim.spec.preprocess.get("size") != source.spec.preprocess["size"]:
        raise InputError(
            f"--generator makes noise for {source.spec.preprocess['size']} px images; give the model that --image-size"
        )
    ranks, precision = evaluation.ranks, evaluation.precision
    pixels, source_pixels = (Pixels(encoder.spec).to(ranks.device) for encoder in (victim, source))
    of_rank, target_embeddings, words = [], [], evaluation.classes.words_by_label()
    for batch in evaluation.batches():
        of_rank += scored_samples(batch, words)
        target_embeddings.append(source.encode_media(source_pixels.normalise(pixels.restore(batch.media))))
    parts = ranks.gather(of_rank)
    samples, done = [sample for part in parts for sample in part], sum(map(len, parts[: ranks.rank]))
    targets = torch.from_numpy(_targets(len(samples))).to(ranks.device)
    wanted = gather_rows(target_embeddings, evaluation)[targets]

    embedded: dict[str, list[Tensor]] = defaultdict(list)
    largest, examples = 0.0, []
    for batch in evaluation.batches():
        clean = pixels.restore(batch.media)
        noises = {
            "clean": torch.zeros_like(clean),
            "generator": noise_for(wanted[done : done + len(batch)]),
            "random": bound * _random_signs(batch.samples, clean),
        }
        images = {name: (clean + noise).clamp(0, 1) for name, noise in noises.items()}
        for name, noisy in images.items():
            embedded[name].append(embed_media(victim, pixels.normalise(noisy), precision))
        largest = max(largest, (images["generator"] - clean).abs().max().item())
        shown = [row for row in range(len(batch)) if (done + row) % max(1, len(of_rank) // _EXAMPLES) == 0]
        examples += [[noisy[row].cpu() for noisy in images.values()] for row in shown]
        done += len(batch)

    media = {name: gather_rows(embedded[name], evaluation) for name in ("clean", "generator", "random")}
    metrics: dict[str, float] = {}
    for name, vectors in media.items():
        scores = score_embeddings(Embedded(victim, vectors, samples, evaluation, loss)).metrics
        scores["cosine_to_target"] = F.cosine_similarity(vectors, media["clean"][targets]).mean().item()
        metrics |= {f"{name}_{metric}": value for metric, value in scores.items()}
    metrics |= {"loss": 1 - metrics["generator_cosine_to_target"], "largest_noise": 255 * max(ranks.gather(largest))}
    return Report(
        metrics | evaluation.counts(len(samples)), _picture(examples[:_EXAMPLES], bound) if ranks.is_first else None
    )


def _picture(examples: list[list[Tensor]], bound: float) -> Image.Image:
    tiles = []
    for clean, attacked, random in examples:
        views = {
            "clean": clean,
            "with generated noise": attacked,
            "that noise, magnified": 0.5 + (attacked - clean) / bound / 2,
            "with random noise": random,
        }
        tiles += [
            Tile(Image.fromarray((255 * view).clamp(0, 255).byte().permute(1, 2, 0).numpy()), name)
            for name, view in views.items()
        ]
    return draw_sheet(tiles, 4, f"Noise of at most {255 * bound:g} grey levels", text_lines=1)
