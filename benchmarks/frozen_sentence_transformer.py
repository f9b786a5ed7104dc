"""The peer of `search_accuracy`: frozen towers under new projections, in Sentence Transformers' trainer."""

import functools
import json
from pathlib import Path
from typing import Any, cast

import timm
import torch
from datasets import Dataset
from PIL import Image
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.base.modules import InputModule
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch import Tensor, nn


class Trunks:
    def __init__(self, image: str, text: str, size: int) -> None:
        self._image: Any = timm.create_model(image, True, num_classes=0).eval()
        self._text = cast(Any, nn.Sequential(*list(SentenceTransformer(text))[:2]))
        settings = timm.data.resolve_model_data_config(self._image) | {"input_size": size, "crop_pct": 1.0}
        self._transform = timm.data.create_transform(**settings)
        self.widths = {"image": self._image.num_features, "text": self._text[1].get_embedding_dimension()}

    @torch.no_grad()
    def __call__(self, side: str, inputs: list[str]) -> Tensor:
        if side == "image":
            return self._image(torch.stack([self._transform(Image.open(path).convert("RGB")) for path in inputs]))
        return self._text.eval()(self._text[0].preprocess(inputs))["sentence_embedding"]


class Remembered:
    """The same features, computed once. That changes the time of a run, and not its result."""

    def __init__(self, trunks: Trunks) -> None:
        self._trunks, self._rows, self.widths = trunks, dict[str, Tensor](), trunks.widths

    def __call__(self, side: str, inputs: list[str]) -> Tensor:
        new = sorted({*inputs} - self._rows.keys())
        for part in (new[at : at + 64] for at in range(0, len(new), 64)):
            self._rows.update(zip(part, self._trunks(side, part), strict=True))
        return torch.stack([self._rows[name] for name in inputs])


class _Projections(InputModule):
    def __init__(self, trunks: Any, width: int) -> None:
        super().__init__()
        self._trunks = functools.partial(trunks)
        self.sides = nn.ModuleDict({side: nn.Linear(size, width, bias=False) for side, size in trunks.widths.items()})

    def preprocess(self, inputs: list[str], prompt: str | None = None, **_: Any) -> dict[str, Tensor]:
        side = "image" if inputs[0].endswith(".jpg") else "text"
        return {"pixel_values" if side == "image" else "input_ids": self._trunks(side, inputs)}

    def forward(self, features: dict[str, Tensor], **_: Any) -> dict[str, Tensor]:
        side, name = ("image", "pixel_values") if "pixel_values" in features else ("text", "input_ids")
        return features | {"sentence_embedding": self.sides[side](features[name])}

    def save(self, *_: Any, **__: Any) -> None:
        """Its callers score the model in memory."""


def fine_tune(
    trunks: Any, table: Path, negatives: int, width: int, lr: float, seed: int, steps: int, batch: int
) -> Any:
    """On a table that `mine` wrote, with its recommended loss and sampler. Its ranking loss takes no grades."""
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    columns = [
        [row["caption"], *(str(table.parent / name) for name in (row["image"], *row["negative_images"][:negatives]))]
        for row in rows
    ]
    names = ["anchor", "positive", *(f"negative_{at}" for at in range(negatives))]
    data = Dataset.from_list([dict(zip(names, row, strict=True)) for row in columns if len(row) == len(names)])
    torch.manual_seed(seed)
    model = SentenceTransformer(modules=[_Projections(trunks, width)], device="cpu")
    arguments = SentenceTransformerTrainingArguments(
        str(table.parent / "peer"),
        max_steps=steps,
        per_device_train_batch_size=batch,
        learning_rate=lr,
        warmup_steps=steps // 10,
        batch_sampler="no_duplicates",
        seed=seed,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model.model_card_data.generate_widget_examples = False
    SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=MultipleNegativesRankingLoss(model)).train()
    return model
