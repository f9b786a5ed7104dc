"""Training two towers to agree: CLIP, SigLIP and multi-positive."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from dali_pipe.base.device import to_device
from dali_pipe.base.errors import InputError
from dali_pipe.feed.layout import Layout
from dali_pipe.loading.batch import Batch
from dali_pipe.media.image_transform import ImageTransform
from trainer.data.training import TrainData
from trainer.evaluation.pairs import evaluate_pairs
from trainer.evaluation.report import Evaluation, Report
from trainer.losses.captions import CaptionLoss
from trainer.losses.contrastive import CONTRASTIVE_LOSSES, ClipLoss, SigLipLoss
from trainer.losses.distillation import CosineDistance, Divergence
from trainer.losses.each_caption import EachCaption
from trainer.losses.loss import Outputs, Weighted
from trainer.losses.matryoshka import Matryoshka
from trainer.losses.own import OwnTerm, load_loss
from trainer.losses.relevance import JudgedPairs, RelevanceLoss
from trainer.models.decoder import NO_TARGET
from trainer.models.documents import documents_and_queries
from trainer.models.encoder import Encoder
from trainer.models.spec import ModelSpec
from trainer.models.tower import Captions, Flops
from trainer.models.trial_input import feature_width
from trainer.runtime.ranks import Ranks
from trainer.settings.config import TrainConfig
from trainer.settings.own_code import OwnCode
from trainer.settings.plan import Defaults
from trainer.tasks.task import Task

MAX_LOGIT_SCALE = math.log(100)
_PROJECTION_LR = 1e-3


class Contrastive(Task):
    always_autocasts = True
    normalises_pixels = True  # inside the compiled tower, where it costs no pass of its own

    _layout: Layout | None = None  # where batches hold more than pairs

    def __init__(self, config: TrainConfig, encoder: Encoder, ranks: Ranks, metadata: dict[str, Any]) -> None:
        super().__init__(config, encoder, ranks, metadata)
        loss = config.loss or encoder.spec.usual_loss
        term = OwnTerm(load_loss(loss, ranks.device)) if isinstance(loss, OwnCode) else CONTRASTIVE_LOSSES[loss]()
        self.terms = [Weighted("contrastive", term, 1 - config.distill_weight if config.teacher else 1)]
        if config.teacher:  # which never runs in the loop
            teacher, width = metadata["teacher"], feature_width(encoder)
            self.terms.append(Weighted("distillation", Divergence(teacher["scale"]), config.distill_weight))
            self.terms.append(Weighted("feature", CosineDistance(), config.distill_feature_weight))
            # One for both towers, or they could each match the teacher and not each other.
            self.to_teacher = nn.Identity() if width == teacher["width"] else nn.Linear(width, teacher["width"], False)
        self._caption_loss = CaptionLoss()
        if config.caption_loss:
            self.terms.append(Weighted("caption", self._caption_loss, config.caption_loss))
        is_softmax = (encoder.spec.usual_loss if isinstance(loss, OwnCode) else loss) != "siglip"
        if is_softmax and (pretrained := encoder.logit_scale.item()) > MAX_LOGIT_SCALE + 1e-6:
            metadata.setdefault("max_logit_scale", pretrained)
        self._max_logit_scale = metadata.get("max_logit_scale", MAX_LOGIT_SCALE) if is_softmax else None
        if loss in ("clip", "multi-positive") and encoder.logit_bias is not None:
            encoder.logit_bias.requires_grad_(False)  # a softmax ignores it

    def keep_format_1_rules(self) -> None:
        self._max_logit_scale = MAX_LOGIT_SCALE
        if isinstance(loss := self.terms[0].term, ClipLoss) and loss.ids:
            loss.ids = ("pair_ids",) * 3 if self.config.group_column or not isinstance(loss, SigLipLoss) else ()
        if isinstance(loss, ClipLoss):
            loss.set_ids = loss.ids

    @classmethod
    def takes_further_inputs(cls, config: TrainConfig) -> bool:
        return cls.forward is Contrastive.forward and not (hasattr(cls, "loss") or isinstance(config.loss, OwnCode))

    def adapt_to(self, data: TrainData) -> None:
        term, device = self.terms[0].term, self.ranks.device
        if relations := data.relations:
            if hasattr(self, "loss") or not isinstance(term, ClipLoss):
                raise InputError(f"{self.config.task}: to take search data as plain pairs, define loss in its class")
            pairs = (to_device(np.array(relations[name]), device) for name in ("pairs", "pair_weights"))
            relevance = JudgedPairs(next(pairs), next(pairs), relations.about["queries"])
            self.metadata["has_titles"] = data.layout.has_titles
            self._layout, term = data.layout, RelevanceLoss(term, relevance, data.layout.captions)
        elif data.layout.captions > 1:
            self._layout, term = data.layout, EachCaption(term)
        if self.config.matryoshka:
            if hasattr(self, "loss"):
                raise InputError(f"--matryoshka has no effect: {self.config.task} brings its own loss")
            width, _ = feature_width(self.encoder), self.train()
            if (widest := max(self.config.matryoshka)) > width:
                raise InputError(f"--matryoshka {widest}: this model's embeddings have {width} dimensions")
            term = Matryoshka(term, sorted({*self.config.matryoshka, width}))
        self.terms = [self.terms[0]._replace(term=term), *self.terms[1:]]

    @staticmethod
    def defaults(config: TrainConfig, spec: ModelSpec) -> Defaults:
        loss = None if isinstance(config.task, OwnCode) else spec.usual_loss  # a subclass may bring its own
        usual = Task.defaults(config, spec)._replace(loss=loss)
        if not spec.has_random_projections or config.lora_rank:
            return usual
        return (
            usual._replace(lr=_PROJECTION_LR) if len(set(config.freeze)) == 2 else usual._replace(new_lr=_PROJECTION_LR)
        )

    def forward(self, batch: Batch) -> Outputs:
        stored = {tower: batch.arrays[tower] for tower in batch.arrays.keys() & ("media", "text")}
        captions = None if "text" in stored else self.encoder.text.prepare(batch.tokens, batch.lengths, batch.packing)
        media, text, scale, bias, *cells = self._embed(None if "media" in stored else batch.media, captions, stored)
        outputs = {"media": media, "text": text, "logit_scale": scale, "logit_bias": bias, "pair_ids": batch.pair_ids}
        if self._layout:
            outputs |= documents_and_queries(media, text, self._layout, batch.arrays, self.config.title_weight)
        if cells and self.encoder.decoder:
            states, targets, owners = cells
            losses = self._caption_loss.of_cells(states, targets, *self.encoder.decoder.head())
            for name, values in (("caption_sums", losses), ("caption_tokens", (targets != NO_TARGET).long())):
                outputs[name] = values.new_zeros(len(batch)).index_add(0, owners % len(batch), values)
        if (ids := batch.identities) is not None:
            outputs |= {"media_ids": ids[0], "caption_ids": ids[1], "all_caption_ids": ids[2:].T}
        for tower in ("media", "text") if self.config.teacher else ():
            outputs[f"projected_{tower}"] = F.normalize(self.to_teacher(outputs[tower]).float(), dim=-1)
        return outputs

    def _embed(self, media: Any, captions: Captions | None, stored: Outputs) -> tuple[Tensor, ...]:
        encoder = self.encoder
        if self.config.caption_loss and encoder.decoder and captions:
            features: Sequence[Tensor] = encoder.decoder(encoder.normalise(media), captions)
        else:
            features = (
                encoder.media.project(stored["media"]) if media is None else encoder.media(encoder.normalise(media)),
                encoder.text.project(stored["text"]) if captions is None else encoder.text(captions),
            )
        return *(F.normalize(side.float(), dim=-1) for side in features[:2]), *encoder.logit_terms(), *features[2:]

    def compile_towers(self, compile: Callable[[Callable], Callable]) -> None:
        self._embed = compile(self._embed)  # type: ignore[method-assign]

    def evaluate(self, evaluation: Evaluation) -> Report:
        return evaluate_pairs(self.encoder, evaluation, self.objective)

    def end_step(self) -> None:
        scale = self.encoder.logit_scale
        if scale.requires_grad and self._max_logit_scale:
            scale.clamp_(0, self._max_logit_scale)

    def observations(self) -> dict[str, float]:
        scale: Any = self.encoder.logit_scale.detach()
        return {"logit_scale": (scale.full_tensor() if hasattr(scale, "full_tensor") else scale).exp().item()}

    def flops(self, spec: ModelSpec) -> Flops | None:
        encoder = self.encoder
        if spec.modality != "image" or not all(w.requires_grad for w in encoder.parameters() if w.numel() > 1):
            return None  # frozen parts skip some of the backward pass
        image, text = encoder.media.flops(ImageTransform(**spec.preprocess).shape), encoder.text.flops()
        images, texts = (self._layout or Layout()).media, (self._layout or Layout()).texts
        return image and text and Flops(images * image.per_sample + texts * text.per_sample, text.per_token)
