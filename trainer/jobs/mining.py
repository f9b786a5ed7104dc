"""daliclip mine: each sample's hardest negative images and captions."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dali_pipe.base.errors import InputError
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import SideArray
from dali_pipe.index.relations import ABSENT, Relations
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.index.unknown_tokens import check_captions_are_known
from dali_pipe.tools.mined_table import Mined, write_mined
from trainer.data.opening import refuse_mixed_splits
from trainer.data.relating import open_relations
from trainer.evaluation.report import Evaluation
from trainer.features.cache import FeatureCache
from trainer.features.hard_negatives import hardest
from trainer.jobs.evaluating import prepare
from trainer.models.documents import with_titles
from trainer.settings.passes import MineSettings

_ROWS_AT_ONCE = 8192


def _whole(array: SideArray, device: torch.device) -> tuple[Tensor, dict[int, str]]:
    """All its rows, and the reasons for those that it lacks."""
    rows, reasons = np.zeros((array.samples, array.width), array.dtype), {}
    for span in (
        range(array.samples)[start : start + _ROWS_AT_ONCE] for start in range(0, array.samples, _ROWS_AT_ONCE)
    ):
        for at, content in zip(span, array.read(span), strict=True):
            if isinstance(content, str):
                reasons[at] = content
            else:
                rows[at] = np.frombuffer(content, array.dtype)
    return torch.from_numpy(rows).to(device), reasons


@dataclasses.dataclass
class _Miner:
    relations: Relations
    images: Tensor
    texts: Tensor
    settings: MineSettings
    title_weight: float | None

    def documents(self, rows: np.ndarray) -> Tensor:
        titles = self.relations["titles"][rows]
        has_title = torch.from_numpy(titles != ABSENT).to(self.images.device)
        images = self.images[self.relations["images"][rows]].float()
        return with_titles(images, self.texts[titles].float(), has_title, self.title_weight)

    def queries(self, rows: np.ndarray) -> Tensor:
        """A sample's captions count alike."""
        relations, parts = self.relations, []
        for row in rows.tolist():
            query = self.texts[np.array(relations.listed("captions", row))].float().mean(0) * relations["has_text"][row]
            if (image := relations["query_rows"][row]) != ABSENT:
                query = query + self.images[relations["images"][image]]
            parts.append(query)
        return F.normalize(torch.stack(parts), dim=-1)

    def mine(self, anchors: np.ndarray, usable: np.ndarray) -> dict[int, Mined]:
        """Both are rows. Negatives come from the usable ones."""
        relations, mined = self.relations, {}
        ids, images = relations["documents"], relations["images"]
        marks = np.stack([ids[usable, 0], images[usable]], 1)
        corpus = usable[np.sort(np.unique(marks, axis=0, return_index=True)[1])]
        owners = np.repeat(np.arange(len(ids)), np.diff(relations["captions_starts"]))
        is_text = np.isin(owners, usable) & (relations["query_rows"][owners] == ABSENT)
        texts, firsts = np.unique(relations["captions"][is_text], return_index=True)
        places = np.flatnonzero(is_text)[firsts]
        origins = np.stack([owners[places], places - relations["captions_starts"][owners[places]]], 1)
        documents, captions = self.documents(corpus), self.texts[texts].float()
        for rows in np.split(anchors, range(_ROWS_AT_ONCE, len(anchors), _ROWS_AT_ONCE)) if len(anchors) else ():

            def is_true_document(at: int, found: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
                is_relevant = relations.weights(ids[corpus[found], None], relations.listed("queries", rows[at])).any(1)
                own = images[[rows[at], rows[at] if (of := relations["query_rows"][rows[at]]) == ABSENT else of]]
                return is_relevant | np.isin(images[corpus[found]], own)

            def is_true_caption(at: int, found: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
                return relations.weights(ids[rows[at]], texts[found]) > 0

            own, queries = self.documents(rows), self.queries(rows)
            scores = (own * queries).sum(1)
            ceilings, count = scores - self.settings.margin * scores.abs(), self.settings.negatives
            of_images = hardest(queries, ceilings, documents, ids[corpus, 0], is_true_document, count)
            of_texts = (
                hardest(own, ceilings, captions, texts, is_true_caption, count) if len(texts) else (texts for _ in rows)
            )
            for row, score, found, wrong in zip(rows.tolist(), scores.tolist(), of_images, of_texts, strict=True):
                mined[row] = Mined(score, corpus[found].tolist(), origins[wrong].tolist())
        return mined


def _usable_rows(relations: Relations, reasons: dict[int, str], evaluation: Evaluation) -> np.ndarray:
    rows, images = evaluation.dataset.in_whole(), relations["images"]
    queries, is_unusable = relations["query_rows"][rows], np.isin(np.arange(len(relations.images)), list(reasons))
    is_bad = is_unusable[images[rows]] | ((queries != ABSENT) & is_unusable[images[queries]])
    is_incomplete = ~relations["is_graded"] | (np.diff(relations["captions_starts"]) == 0)
    is_bad |= (is_incomplete & ~relations["is_only_a_document"])[rows]
    for row in rows[is_bad][:1].tolist():
        part, entry = relations.rows.entry(row)
        grade, of_query = entry.roles().grade, "its query is unusable" if entry.caption_count else "no caption"
        reason = reasons.get(int(images[row])) or (grade if isinstance(grade, str) else of_query)
        evaluation.judge_bad_samples(int(is_bad.sum()), BadSample(part.file.path, entry.texts().key, reason))
    return rows[~is_bad]


def mine(settings: MineSettings) -> str | None:
    """A summary, on rank 0."""
    if not settings.output.endswith((".jsonl", ".parquet")):
        raise InputError(f"--output {settings.output}: must end in .jsonl or .parquet")
    blueprint, evaluation = prepare(settings)
    dataset, ranks = evaluation.dataset, evaluation.ranks
    refuse_mixed_splits(dataset, ranks, "held-out samples would become negatives")
    ranks.on_first(lambda: check_captions_are_known(dataset, TokenCodec(evaluation.tokenizer)))
    relations, encoder = open_relations(dataset, ranks), blueprint.build().to(ranks.device).eval()
    cache = FeatureCache(encoder, ranks, evaluation.precision, True, "the model", settings.decode_threads)
    images, reasons = _whole(cache.of_media(relations.images, evaluation.transform), ranks.device)
    miner = _Miner(
        relations, images, _whole(cache.of_texts(relations), ranks.device)[0], settings, evaluation.title_weight
    )
    usable = _usable_rows(relations, reasons, evaluation)
    anchors = np.intersect1d(usable, relations["positives"])
    parts = ranks.gather(miner.mine(np.array_split(anchors, ranks.size)[ranks.rank], usable))
    mined = {row: found for part in parts for row, found in part.items()}
    ranks.on_first(lambda: write_mined(settings.output, relations, usable, mined, evaluation.tokenizer))
    of_images, of_texts = np.mean([(len(found.media), len(found.captions)) for found in mined.values()] or [(0, 0)], 0)
    summary = (
        f"wrote {len(usable):,} rows to {settings.output}. The {len(mined):,} relevant ones have on average "
        f"{of_images:.1f} negative images and {of_texts:.1f} negative captions"
    )
    return summary if ranks.is_first else None
