"""daliclip search."""

import logging

import torch

from dali_pipe.base.errors import InputError
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.names import samples_named
from dali_pipe.sources.record import SourceOptions
from dali_pipe.storage.cache import local_copy
from dali_pipe.tools.sheet import Tile, draw_sheet, save_picture
from dali_pipe.tools.verify import picture_of
from trainer.data.opening import image_transform
from trainer.features.embedding_pass import model_digest
from trainer.features.embedding_search import Embeddings
from trainer.jobs.inference import Model
from trainer.models.registry import Blueprint, trained_model
from trainer.settings.config import SourceSettings
from trainer.settings.passes import SearchSettings

log = logging.getLogger("daliclip")

_MOST_TILES = 200


def search(settings: SearchSettings) -> list[tuple[str, float]]:
    torch.manual_seed(0)  # as `embed` does
    blueprint = trained_model(settings)
    blueprint.averaged = settings.ema
    embeddings = Embeddings(settings.file, blueprint.spec.modality)
    if pixel_range := embeddings.about.get("pixel_range"):
        blueprint.spec.preprocess["pixel_range"] = pixel_range
    if (settings.dim or 0) > embeddings.width:
        raise InputError(f"--dim {settings.dim}: {settings.file} has {embeddings.width} dimensions")
    model = Model(blueprint, torch.device(settings.device))
    query = model.encode_image(local_copy(settings.image)) if settings.image else model.encode_text(settings.text or "")
    if query.shape[1] < embeddings.width or embeddings.about.get("model") not in (None, model_digest(model.encoder)):
        raise InputError(
            f"{settings.file}: was embedded by another model than {settings.model}, or by another of its "
            "checkpoints. Give that one, or embed the data again."
        )
    if not embeddings.about:
        log.warning(f"{settings.file}: does not say which model wrote it, so that cannot be checked")
    query = torch.nn.functional.normalize(query[:, : settings.dim or embeddings.width])
    hits = embeddings.nearest(query[0].numpy(), settings.top)
    if settings.sheet:
        _draw(settings, embeddings.about, hits[:_MOST_TILES], blueprint)
    return hits


def _draw(settings: SearchSettings, about: dict, hits: list[tuple[str, float]], blueprint: Blueprint) -> None:
    if not about.get("data"):
        raise InputError(f"--sheet: {settings.file} does not say where its images are. Embed the data again.")
    dataset = Dataset(
        about["data"], tokenizer := blueprint.tokenizer(), SourceOptions(**about["options"]), about["index"]
    )
    numbers = dict[str, int]()
    for name, number in samples_named(dataset, tokenizer, dict(hits)):
        numbers.setdefault(name, number)
    transform = image_transform(blueprint.spec, SourceSettings())
    tiles = [
        Tile(picture_of(dataset, numbers[key], transform)[0] if key in numbers else None, f"{score:.3f} {key}")
        for key, score in hits
    ]
    assert settings.sheet
    save_picture(
        draw_sheet(tiles, 5, " ".join(str(settings.text or settings.image).split()), text_lines=2), settings.sheet
    )
