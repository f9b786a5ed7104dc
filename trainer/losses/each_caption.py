"""Several captions for each image, all of them positives."""

from collections.abc import Sequence

import torch

from dali_pipe.loading.batch import Batch
from trainer.losses.loss import Around, Outputs, Value
from trainer.runtime.ranks import Ranks


class EachCaption(Around):
    """The mean of another term over the samples' first captions, their second ones, and so on."""

    def __call__(self, outputs: Outputs, batches: Sequence[Batch], ranks: Ranks) -> Value:
        ids = torch.cat([batch.arrays["caption_ids"] for batch in batches]).unbind(1)
        texts = [outputs["text"], *outputs["further_text"].unbind(1)]
        values = [
            self.term(outputs | {"text": text.contiguous(), "caption_ids": of_text}, batches, ranks)[0]
            for text, of_text in zip(texts, ids, strict=True)
        ]
        return torch.stack(values).mean(), {}
