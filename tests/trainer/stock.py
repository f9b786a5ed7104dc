"""Pretrained models made on the spot, and their embeddings by us and by stock libraries."""

import open_clip
import peft
import torch
import transformers
from safetensors.torch import save_file

import trainer
from tests.samples import TINY_MODEL, picture, write_model

CAPTIONS = ["red picture 4", "", "wow!!! so good", "far too long " * 60, "a <added> token"]
ODD = {"mean": [0.2, 0.5, 0.7], "std": [0.5, 0.1, 0.3], "resize_mode": "squash", "interpolation": "bilinear"}
IMAGE = picture(0, (32, 32))  # already the right size, so no library resamples it


def pretrained(folder, config=TINY_MODEL, **preprocess):
    model = write_model(folder, config, **preprocess)
    torch.manual_seed(0)
    save_file(open_clip.create_model(model).state_dict(), folder / "open_clip_model.safetensors")
    return model


def ours(model):
    loaded = trainer.load(model, device="cpu")
    return loaded.encode_image(IMAGE), loaded.encode_text(CAPTIONS)


@torch.no_grad()
def in_open_clip(folder):
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    tokens = open_clip.get_tokenizer(f"local-dir:{folder}")(CAPTIONS)
    return model.eval().encode_image(transform(IMAGE)[None], True), model.encode_text(tokens, True)


@torch.no_grad()
def in_transformers(folder, adapter=None):
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    output = model.eval()(
        **processor(text=CAPTIONS, images=IMAGE, padding="max_length", truncation=True, return_tensors="pt")
    )
    return output.image_embeds, output.text_embeds


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
