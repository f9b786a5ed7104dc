"""Train a model of your own: python examples/own_model.py DATA RUN [STEPS]

From the command line, in this folder: daliclip train --model py:own_model.SmallClip --train-data DATA --output RUN
"""

import sys

from torch import Tensor, nn

import trainer


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(4, outputs), nn.GELU())


class SmallClip(nn.Module):
    """A few convolutions, and a bag of words."""

    image_size = 64

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(stage(3, 32), stage(32, 64), stage(64, 128))
        self.image_projection = nn.Linear(128, 64)
        self.words = nn.EmbeddingBag(49408, 64, padding_idx=0)  # CLIP's vocabulary
        self.text_projection = nn.Linear(64, 64)

    def encode_image(self, images: Tensor) -> Tensor:
        return self.image_projection(self.stages(images).mean((2, 3)))

    def encode_text(self, tokens: Tensor) -> Tensor:
        return self.text_projection(self.words(tokens))

    def image_layers(self) -> list[nn.Module]:
        """Optional. LoRA, --freeze-media-blocks, --activation-checkpointing and --fsdp work on these."""
        return list(self.stages)


if __name__ == "__main__":
    data, run, *steps = sys.argv[1:]
    config = trainer.TrainConfig(
        model=SmallClip, train_data=data, output=run, steps=steps[0] if steps else 300, batch_size=32, lr=2e-3
    )
    outcome = trainer.train(config)
    if not outcome.status:
        model = trainer.load(run, trust_code=True)
        print("a caption's embedding has the shape", list(model.encode_text("a harbor").shape))
    sys.exit(outcome.status)
