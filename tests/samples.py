"""Small data sets and models, made on the spot."""

import csv
import io
import json
import struct
import tarfile

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from trainer.settings.config import ModelSettings
from trainer.store.checkpoint import find_checkpoint
from trainer.store.lines import read_lines
from trainer.store.run_folder import RunFolder

TINY_MODEL = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}
COLOURS = {"red": (220, 30, 30), "green": (30, 180, 60), "blue": (40, 60, 220), "yellow": (230, 220, 40)}
RECORDIO_MAGIC = b"\x0a\x23\xd7\xce"


def write_model(folder, config, **preprocess):
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    return f"local-dir:{folder}"


def with_weights(model):
    """A `local-dir:` model gets seeded ones, since only training takes a model without."""
    from trainer.models.registry import resolve_model

    torch.manual_seed(0)
    tensors = resolve_model(ModelSettings(model=model)).build().weights()
    path = f"{model.removeprefix('local-dir:')}/open_clip_model.safetensors"
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path)
    return model


def picture(number, size=(48, 40)):
    noise = np.random.default_rng(number).integers(-70, 70, (4, 5, 3))
    coarse = (noise + list(COLOURS.values())[number % 4]).clip(0, 255).astype(np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def captions(number):
    colour = list(COLOURS)[number % 4]
    return [f"{colour} picture {number}", f"something {colour}" + " and more" * (number % 5)]


def write_jsonl(folder, count):
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        (folder / f"images/{number}.jpg").write_bytes(encode(picture(number)))
        rows.append({"image": f"images/{number}.jpg", "captions": captions(number), "label": list(COLOURS)[number % 4]})
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "pairs.jsonl"


def write_rows(folder, rows, name="rows.csv", encoding="utf-8"):
    """A table. Images that come as bytes are written beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / name, "w", encoding=encoding, newline="") as file:
        (writer := csv.DictWriter(file, list(rows[0]))).writeheader()
        for number, row in enumerate(rows):
            if isinstance(row.get("image"), bytes):
                (folder / f"{name}-{number}.jpg").write_bytes(row["image"])
                row = row | {"image": f"{name}-{number}.jpg"}
            writer.writerow(row)
    return folder / name


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def write_shard(path, images, first=0):
    members = {}
    for number, image in enumerate(images, first):
        members |= {f"{number}.jpg": image, f"{number}.txt": f"picture {number}"}
    return write_tar(path, members)


def write_recordio(path, records):
    """`records` are (token ids, image bytes). Payloads are split at aligned magic numbers, as MXNet does."""
    index = []
    with open(path, "wb") as file:
        for number, (ids, image) in enumerate(records):
            ids = np.asarray(ids, "<f4").ravel()
            payload = struct.pack("<IfQQ", len(ids), 0, number, 0) + ids.tobytes() + image
            cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == RECORDIO_MAGIC]
            parts = [payload[a + 4 : b] for a, b in zip([-4, *cuts], [*cuts, len(payload)], strict=True)]
            kinds = [1, *[2] * (len(parts) - 2), 3] if cuts else [0]
            index.append(f"{number}\t{file.tell()}\n")
            for kind, part in zip(kinds, parts, strict=True):
                file.write(RECORDIO_MAGIC + struct.pack("<I", kind << 29 | len(part)) + part + bytes(-len(part) % 4))
    path.with_suffix(".idx").write_text("".join(index))
    return path


def undecodable_for_dali():
    """A JPEG with a sound header and end marker, whose tables are broken."""
    data = bytearray(encode(picture(0)))
    at = data.index(b"\xff\xc4")
    data[at + 5 : at + 21] = b"\xff" * 16
    return bytes(data)


def with_segment(jpeg, marker, content, after_frame=False):
    """The JPEG with one more segment, first or between its frame header and its Huffman tables."""
    at = jpeg.index(b"\xff\xc4") if after_frame else 2
    return jpeg[:at] + struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content + jpeg[at:]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    tags[0x010F] = "a camera"
    return tags.tobytes()


def mutated(files, count, seed, header_bytes):
    """Copies of the files, each with a few bytes or a run of them overwritten, put in or cut out near its start."""
    chance = np.random.default_rng(seed)
    for number in range(count):
        data = bytearray(files[number % len(files)])
        for _ in range(chance.integers(1, 3)):
            at = int(min(header_bytes, len(data)) * chance.random() ** 2)
            size = chance.choice([1, 1, 1, 2, 4, 200])
            noise = [bytes(int(size)), b"\xff" * size, chance.bytes(size), chance.bytes(size)][chance.integers(4)]
            replaced, new = [(size, noise), (size, noise), (size, noise), (0, noise), (size, b"")][chance.integers(5)]
            data[at : at + replaced] = new
        yield bytes(data)


def metrics(run, name="metrics.jsonl"):
    return list(read_lines(run / name))


def checkpoint_folders(run):
    return RunFolder(run).checkpoints()


def weights(run, file="model"):
    return find_checkpoint(run).tensors(file)


def same_weights(first, second, file="model"):
    a, b = weights(first, file), weights(second, file)
    return a.keys() == b.keys() and len(a) > 0 and all(a[name].equal(b[name]) for name in a)


def tone(hertz, rate, seconds):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def encode_sound(sound, rate, format, subtype=None):
    import soundfile  # the GPU tests run where it is absent

    file = io.BytesIO()
    soundfile.write(file, sound, rate, subtype, format=format)
    return file.getvalue()
