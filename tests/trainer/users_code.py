"""Models, losses and tasks as users would write them, right and wrong."""

import random
import zlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import trainer
from examples.own_loss import info_nce


class Plain(nn.Module):
    """No logit scale, no named layers, a weight that both towers use, one that neither does, and every dice."""

    image_size = (16, 24)

    def __init__(self, width=8):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3 * 16 * 24, 16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, 16))
        self.words, self.mixer = nn.Embedding(49408, 4), nn.Sequential(nn.Linear(4, 16))
        self.shared, self.spare = nn.Linear(16, width), nn.Linear(2, 2)

    def encode_image(self, images):
        shake = random.random() + np.random.rand() if self.training else 0
        return self.shared(self.encoder(images.view(len(images), -1) + 0.1 * shake))

    def encode_text(self, tokens):
        return self.shared(self.mixer(self.words(tokens[:, :8]).mean(1)))


class Layered(Plain):
    image_mean, image_std = [0.5] * 3, [0.25] * 3

    def __init__(self):
        super().__init__()
        self.words, self.logit_scale = nn.Embedding(64, 4), nn.Parameter(torch.tensor(2.0))

    def tokenizer(self, texts):
        return [([1 + zlib.crc32(word.encode()) % 63 for word in text.split()] + [0] * 6)[:6] for text in texts]

    def image_layers(self):
        return [self.encoder[0], self.encoder[3]]

    def text_layers(self):
        return self.mixer


class Stateful(Plain):
    """Reassigns a buffer that it reads, keeps an activation, and uses one layer only now and then."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(8))
        self.calls, self.rare = [], nn.Linear(8, 8)

    def encode_image(self, images):
        self.last = features = super().encode_image(images)
        features = features - self.center
        if self.training:
            self.center = 0.5 * self.center + 0.5 * self.last.detach().mean(0)
            self.calls.append(features.detach())
        return self.rare(features) if self.training and len(images) > 2 and random.random() < 0.7 else features


class Narrow(nn.Module):
    """Its blocks have a convolution, a matrix with fewer rows than there are ranks, and odd sizes."""

    image_size = 32

    def __init__(self):
        super().__init__()
        self.patches, self.words = nn.Conv2d(3, 37, 8, 8), nn.Embedding(131, 37)
        self.down, self.up, self.mixer = nn.Linear(37, 3), nn.Linear(3, 37), nn.Linear(37, 37)

    def encode_image(self, images):
        features = self.patches(images).tanh().mean((2, 3))
        return features + self.up(self.down(features).tanh())

    def encode_text(self, tokens):
        return self.mixer(self.words(tokens[:, :8] % 131).mean(1))

    def image_layers(self):
        return [self.patches, self.down, self.up]

    def text_layers(self):
        return [self.mixer]


class Routed(Narrow):
    """Of its weights two are not contiguous, one leaves its memory, and some are used seldom or never."""

    def __init__(self):
        super().__init__()
        self.patches.to(memory_format=torch.channels_last)
        self.mixer.weight = nn.Parameter(self.mixer.weight.detach().T)
        self.expert, self.spare = nn.Linear(37, 37), nn.Linear(2, 2)

    def encode_text(self, tokens):
        self.words.weight.data = self.words.weight.data.clamp(-1, 1)
        features = super().encode_text(tokens)
        return self.expert(features) if random.random() < 0.2 else features

    def text_layers(self):
        return [self.mixer, self.expert]


class Attending(Plain):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 1)

    def encode_text(self, tokens):
        return self.shared(self.mixer(self.attention(self.words(tokens[:, :8])).mean(1)))

    def text_layers(self):
        return self.attention.layers


class Unpooled(Plain):
    def encode_text(self, tokens):
        return self.words(tokens)


class Uneven(Plain):
    def encode_text(self, tokens):
        return self.words(tokens).mean(1)


class Ragged(Plain):
    def tokenizer(self, texts):
        return [list(text.encode()) for text in texts]


class Deaf(nn.Module):
    def encode_image(self, images):
        return images


class Moved(Layered):
    pass


def needs_a_width(width):
    return Plain(width)


def unscaled(images, texts, scale):
    return info_nce(images, texts, 10)


def for_each_sample(images, texts, scale):
    return (images * texts).sum(1)


def detached(images, texts, scale):
    return info_nce(images, texts, scale).detach()


def of_two(images, texts):
    return images.sum()


def fails_on_the_last_rank(images, texts, scale):
    if torch.distributed.get_rank() == 1:
        raise KeyError("the user's mistake")
    return info_nce(images, texts, scale)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.margin = nn.Parameter(torch.zeros(()))

    def forward(self, images, texts, scale):
        return info_nce(images, texts, scale) + self.margin


class SharedPositives(trainer.Loss):
    whole_batch = True

    def __call__(self, outputs, batches, ranks):
        logits, ids = outputs["logit_scale"] * outputs["media"] @ outputs["text"].T, outputs["pair_ids"]
        same = (ids[:, None] == ids).float()
        targets = same / same.sum(1, keepdim=True)
        return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2, {"rows": len(logits)}


class IsRed(trainer.Task):
    needs_captions, needs_labels = False, True

    def __init__(self, config, encoder, ranks, metadata):
        super().__init__(config, encoder, ranks, metadata)
        self.head = nn.Linear(16, 1)

    def forward(self, batch):
        is_red = torch.tensor([info.labels[0] == "red" for info in batch.info], device=batch.media.device)
        return {"score": self.head(self.encoder.encode_media(batch.media))[:, 0], "is_red": is_red}

    def loss(self, outputs, batches, ranks):
        return F.binary_cross_entropy_with_logits(outputs["score"], outputs["is_red"].float())


class ScoredIsRed(IsRed):
    def evaluate(self, evaluation):
        outputs = [self(batch) for batch in evaluation.batches()]
        right = torch.cat([(output["score"] > 0) == output["is_red"] for output in outputs])
        return trainer.Report({"top1": right.float().mean()})


class Aliased(IsRed):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.image_tower = self.encoder.net.visual


class Bare(IsRed):
    def forward(self, batch):
        return self.head(self.encoder.encode_media(batch.media))


class Closer(trainer.Contrastive):
    def loss(self, outputs, batches, ranks):
        return (outputs["media"] - outputs["text"]).square().sum(1).mean()
