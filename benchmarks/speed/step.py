"""The training step alone, on batches that are already on the device, beside the home library's."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.harness.bench import Bench, Result, against_best_peer, seconds
from benchmarks.harness.models import model_config, save_model
from benchmarks.harness.photos import captions as made_up_captions
from benchmarks.harness.sides import all_at_once, started
from dali_pipe import Batch, Dataset
from dali_pipe.base.device import to_device
from dali_pipe.base.hashing import below
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import packing_to_device
from trainer.data.synthetic import synthetic_loader_media
from trainer.jobs.assembly import assemble
from trainer.models.open_clip.files import clip_tokenizer
from trainer.runtime.peak_flops import peak_tflops
from trainer.runtime.ranks import join_ranks
from trainer.settings.config import TrainConfig

BATCH = {
    "cpu": {"ViT-B-32": 32, "ViT-B-16": 16, "ViT-L-14": 4, "ViT-B-16-SigLIP": 8, "EVA02-B-16": 8},
    "cuda": {"ViT-B-32": 512, "ViT-B-16": 256, "ViT-L-14": 64, "ViT-B-16-SigLIP": 256, "EVA02-B-16": 256},
}
# Takes the captions of several steps, and gives the samples per second over them and the FLOPs per sample.
Steps = Callable[[list[list[str]]], tuple[float, float]]


def ours(bench: Bench, model: str, size: int, compiled: bool) -> Steps:
    config = TrainConfig(
        model=model,
        train_data=("synthetic",),
        output=str(bench.scratch / "none"),
        steps=10**6,
        batch_size=size,
        compile=compiled,
    )
    run = assemble(config, join_ranks(bench.device))
    device, codec = run.ranks.device, TokenCodec(run.data.tokenizer)
    images = synthetic_loader_media(run.data.spec, size, device)
    packer = run.task.encoder.text.row_packer(device, training=True)

    def steps(captions: list[list[str]]) -> tuple[float, float]:
        numbers = np.arange(size)
        batches = [
            Batch(
                images,
                torch.as_tensor(codec.tokenizer(texts)).to(device),
                np.array([len(ids) for ids in codec.encode(texts)]),
                to_device(numbers, device),
                numbers,
            )
            for texts in captions
        ]

        for batch in batches:  # the feed's work, like the tokens
            batch.packing = packing_to_device(packer(batch.lengths), device) if packer else None

        def work() -> None:
            for batch in batches:
                run.stepper.step([batch], 1)
            bench.wait()

        count = size * len(batches)
        return count / seconds(work), sum(run.flops.of(batch) for batch in batches) / count

    return steps


class _Peer(NamedTuple):
    net: Any
    tokenize: Callable[[list[str]], torch.Tensor]
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of images and tokens


def _open_clip(model: str, device: str) -> _Peer:
    import open_clip

    net = open_clip.create_model(model, load_weights=False, device=device)
    softmax = open_clip.ClipLoss(local_loss=True, gather_with_grad=True, cache_labels=True)
    loss = softmax if net.logit_bias is None else open_clip.loss.SigLipLoss()
    return _Peer(net, open_clip.get_tokenizer(model), lambda images, tokens: loss(*net(images, tokens)))


def _transformers(model: str, device: str) -> _Peer:
    """It pads to a batch's longest caption, in steps of 8 tokens, and needs no mask, being causal."""
    from transformers import AutoTokenizer, CLIPModel

    folder = model.removeprefix("transformers:")
    net: Any = CLIPModel.from_pretrained(folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)

    def tokenize(texts: list[str]) -> torch.Tensor:
        return tokenizer(texts, padding=True, pad_to_multiple_of=8, return_tensors="pt").input_ids[:, :77]

    return _Peer(net.to(device), tokenize, lambda images, tokens: net(tokens, images, return_loss=True).loss)


def peer(bench: Bench, model: str, size: int, compiled: bool) -> Steps:
    """What open_clip's trainer does in a step, with fused AdamW, and without the clipping that ours includes."""
    from open_clip_train.optim import wd_param_groups

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    net, tokenize, eager = (_transformers if model.startswith("transformers:") else _open_clip)(model, bench.device)
    optimizer = torch.optim.AdamW(wd_param_groups(net.train(), 0.2), 2e-5, (0.9, 0.98), 1e-6, fused=True)
    images = torch.randn(size, 3, 224, 224, device=bench.device)
    forward = torch.compile(eager) if compiled else eager

    def steps(captions: list[list[str]]) -> tuple[float, float]:
        batches = [tokenize(texts).to(bench.device) for texts in captions]

        def work() -> None:
            for tokens in batches:
                optimizer.zero_grad()
                with torch.autocast(bench.device, torch.bfloat16, enabled=bench.on_gpu):
                    value = forward(images, tokens)
                value.backward()
                optimizer.step()
                with torch.no_grad():
                    net.logit_scale.clamp_(0, math.log(100))
            bench.wait()

        return len(images) * len(batches) / seconds(work), 0.0

    return steps


def _caption_sets(bench: Bench, model: str, count: int) -> dict[str, list[str]]:
    sets = {"captions of about 20 tokens": made_up_captions(count)}
    if model == "ViT-B-32":
        sets["all captions at 77 tokens"] = ["a " * 80] * count
    if model == "ViT-B-32" and bench.captions:
        dataset = Dataset(bench.captions, clip_tokenizer(), index_dir=bench.scratch)
        entries = (entry for _, part in dataset.entries(0, min(len(dataset), 10**5)) for entry in part)
        captions = [caption for entry in entries for caption in entry.texts().captions]
        sets["the given captions"] = [captions[at] for at in below(len(captions), np.arange(count))]
    return sets


def measure_step(bench: Bench, model: str, through_transformers: bool = False) -> Iterator[Result]:
    size, per_round = BATCH[bench.device][model], 10 if bench.on_gpu else 1
    modes = bench.peer_modes(room_for_both=model == "ViT-B-32" or (model != "ViT-L-14" and not bench.on_gpu))
    title = model + " through Transformers" * through_transformers
    saved = save_model(model_config(model), bench.scratch / title, through_transformers)
    library = "Transformers" if through_transformers else "open_clip"
    recipes = {name.replace("open_clip", library): (peer, bench, saved, size, on) for name, on in modes.items()}
    with started(recipes | {"ours": (ours, bench, saved, size, bench.we_compile)}) as sides:
        for number, (label, texts) in enumerate(_caption_sets(bench, title, size * per_round * bench.rounds).items()):
            rounds = np.array(texts, object).reshape(bench.rounds, per_round, size).tolist()
            if bench.on_gpu or number == 0:
                all_at_once(sides, rounds[0] * 2)  # open_clip's loss compiles again once it has cached its labels
            turns = [bench.in_turns(sides, steps) for steps in rounds]
            rates = {name: [each[name][0] for each in turns] for name in sides}
            tokens = np.mean([len(ids) for ids in TokenCodec(clip_tokenizer()).encode(texts)])
            result = against_best_peer(f"{title} step, {label}", rates, batch=size, mean_tokens=round(float(tokens), 1))
            result.details["tflops"] = result.ours * float(np.mean([each["ours"][1] for each in turns])) / 1e12
            if peak := peak_tflops(torch.device(bench.device), "bf16"):
                result.details["mfu"] = result.details["tflops"] / peak
            yield result
