"""Train with a loss of your own: python examples/own_loss.py MODEL DATA RUN [STEPS]

From the command line, in this folder: daliclip train --loss py:own_loss.info_nce ...
The loss sees the whole global batch, on any number of ranks and under accumulation.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import trainer


def info_nce(image_features: Tensor, text_features: Tensor, logit_scale: Tensor) -> Tensor:
    logits = logit_scale * image_features @ text_features.T
    labels = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def with_alignment(image_features: Tensor, text_features: Tensor, logit_scale: Tensor) -> tuple[Tensor, dict]:
    """Also pulls each pair together. The dict's figures go to every logger."""
    distance = (image_features - text_features).square().sum(1).mean()
    return info_nce(image_features, text_features, logit_scale) + 0.1 * distance, {"pair_distance": distance}


if __name__ == "__main__":
    model, data, run, *steps = sys.argv[1:]
    config = trainer.TrainConfig(
        model=model,
        loss=with_alignment,
        train_data=data,
        output=run,
        steps=steps[0] if steps else 300,
        batch_size=16,
        global_batch_size=32,
    )
    sys.exit(trainer.train(config).status)
