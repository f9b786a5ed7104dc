"""Embedding a whole source. Each rank writes parts of the output, so a stopped pass carries on."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError, StorageError
from dali_pipe.base.hashing import digest
from dali_pipe.base.progress import check_room, in_bytes, progress
from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.side_arrays import Rows
from dali_pipe.index.dataset import file_of
from dali_pipe.index.names import SampleNames
from dali_pipe.index.reader import MISSING
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.loading.batch import Batch
from dali_pipe.sources.columns import NONE
from dali_pipe.storage import fs
from dali_pipe.storage.cache import local_home
from dali_pipe.storage.handover import Disks
from dali_pipe.storage.transfer import output_file, remove
from dali_pipe.tools.outputs import EMBEDDINGS_LIST, EMBEDDINGS_PART, is_folder_output
from trainer.data.filling import check_files_stayed, is_same_trial
from trainer.evaluation.documents import embed_documents
from trainer.evaluation.embedding import embed_tokens
from trainer.evaluation.report import Evaluation
from trainer.features.cache import FeatureCache, weights_digest
from trainer.features.embedding_file import VERSION, join_parts, notes_of, write_part
from trainer.models.encoder import Encoder
from trainer.models.trial_input import feature_width

log = logging.getLogger("daliclip")
_COMMENT_BYTES = 50_000  # a zip archive's comment holds 64 KiB
_LEAST_PART, _MOST_PART, _PARTS = 256, 1 << 17, 1024  # samples, samples, and parts of a set in between
_TRIAL_VALUES = 32
_ADVICE = "Make room, or choose another --output."


def model_digest(encoder: Encoder) -> str:
    return weights_digest({name: tensor for name, tensor in encoder.weights().items() if not name.startswith("logit_")})


@dataclass
class EmbeddingPass:
    """A sample without a caption that the model can read gets zeros for its text."""

    encoder: Encoder
    evaluation: Evaluation
    output: str

    def __post_init__(self) -> None:
        evaluation, encoder, dataset = self.evaluation, self.encoder, self.evaluation.dataset
        self._ranks, self._codec = evaluation.ranks, TokenCodec(evaluation.tokenizer)
        has_media = dataset.source_options[0].media_column != NONE
        self._arrays, self._width = [encoder.spec.modality] * has_media + ["text"], feature_width(encoder)
        self._notes = {"version": VERSION, "model": model_digest(encoder), "options": vars(dataset.options)}
        self._notes["pixel_range"] = getattr(evaluation.transform, "pixel_range", ())
        self._notes["index"] = dataset.cache.url or str(dataset.cache.folder)
        self._notes["data"] = sets if len(json.dumps(sets := list(map(str, dataset.sets)))) < _COMMENT_BYTES else None
        inputs = self._notes["model"], encoder.spec.config, evaluation.transform, evaluation.precision.name
        inputs += dataset.fingerprint, encoder.media.width, evaluation.title_weight  # type: ignore[assignment]
        name = self._ranks.on_first(lambda: digest(inputs, dataset.media_stamp(), dataset.sources)[:12])
        outputs = FeatureCache(encoder, self._ranks, evaluation.precision, True, "the model")
        towers = ["media"] * has_media + ["text"]
        self._trial = self._ranks.on_first(lambda: np.concatenate([outputs.trial(of)[:_TRIAL_VALUES] for of in towers]))
        size = min(_MOST_PART, _LEAST_PART * -(-len(dataset) // (_LEAST_PART * _PARTS)))
        starts = enumerate(range(0, len(dataset), size))
        self._spans = {f"{at:05d}-{name}.npz": range(len(dataset))[start : start + size] for at, start in starts}
        place = fs.absolute(self.output)
        self._is_folder = self._ranks.on_first(lambda: is_folder_output(self.output))
        # One file's parts wait beside it, where there must be room for as much.
        waiting = str(local_home("embeddings", place)) if fs.is_remote(place) else f"{place}.partial"
        self._folder = place if self._is_folder else waiting

    def run(self) -> int:
        """Returns the number of rows."""
        ranks, dataset = self._ranks, self.evaluation.dataset
        ranks.on_all(self._make_folder)
        disks = None if fs.is_remote(self._folder) else Disks(ranks, Path(self._folder))
        names = list(self._spans)
        looked_at = [names[at] for at in disks.share(len(names))] if disks else ranks.share(names)
        own = ranks.on_all(lambda: self._finished(set(looked_at)))
        done = {name for of_rank in ranks.gather(list(own)) for name in of_rank}
        own |= self._compute([name for name in names if name not in done], disks)
        by_rank = ranks.gather(own)
        notes = {name: note for of_rank in by_rank for name, note in of_rank.items()}
        bad = [notes[name] for name in names if notes[name]["bad"]]
        count = len(dataset) - sum(note["bad"] for note in bad)
        try:
            self.evaluation.judge_bad_samples(len(dataset) - count, BadSample(*bad[0]["example"]) if bad else None)
        except InputError as error:
            if "--max-bad-share" not in str(error):  # else the parts serve the next try
                self._tidy(lambda name: name in self._spans, disks)
            raise
        if disks:
            first = {name: rank for rank in reversed(range(ranks.size)) for name in by_rank[rank]}
            at_home = {name for rank in disks.ranks[0] for name in by_rank[rank]}
            sent = (name for name in own if first[name] == ranks.rank and name not in at_home)
            disks.hand_over(([Path(self._folder, name)], [0]) for name in sent)
        ranks.on_first(lambda: self._finish(count))
        is_output = self._is_folder and (not disks or not disks.own or Path(self._folder, EMBEDDINGS_LIST).exists())
        self._tidy(lambda name: not (is_output and name in self._spans), disks)
        return count

    def _make_folder(self) -> None:
        try:
            if not fs.is_remote(self._folder):
                Path(self._folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--output {self.output}: cannot be written: {error.strerror}") from error

    def _finished(self, names: set[str]) -> dict[str, dict[str, Any]]:
        """The outcome of each of these parts that is there, and would come out the same now."""
        present = sorted(names.intersection(fs.children(self._folder)))
        outcomes = {name: notes["part"] for name in present if (notes := notes_of(f"{self._folder}/{name}"))}
        return {name: outcome for name, outcome in outcomes.items() if self._still_holds(name, outcome)}

    def _still_holds(self, name: str, outcome: dict[str, Any]) -> bool:
        span = self._spans[name] if outcome["missing"] else range(0)
        stretches = self.evaluation.dataset.entries(span.start, span.stop)
        paths = [path for part, entries in stretches for entry in entries if (path := file_of(part, entry))]
        return fs.count_missing(paths) >= outcome["missing"] and is_same_trial(np.array(outcome["trial"]), self._trial)

    def _compute(self, missing: list[str], disks: Disks | None) -> dict[str, dict[str, Any]]:
        ranks, dataset, row_bytes = self._ranks, self.evaluation.dataset, 4 * self._width * len(self._arrays)
        count, own = sum(len(self._spans[name]) for name in missing), ranks.share(missing)
        size = row_bytes * (count + len(dataset) * (not self._is_folder))
        if disks:  # rank 0's disk takes them all
            needed = count * row_bytes * len(disks.ranks[disks.own]) / ranks.size if disks.own else size
            ranks.on_all(lambda: check_room(Path(self._folder), needed, "storing the embeddings", _ADVICE))
        if not missing:
            return {}
        log.info(f"embeddings: computing {count:,} of {len(dataset):,} samples ({in_bytes(size)}) in {self._folder}")
        names = SampleNames(dataset, self.evaluation.tokenizer, ranks)
        missing_before = ranks.on_first(dataset.count_missing_files)

        def write_own(advance: Callable[[int], None]) -> dict[str, dict[str, Any]]:
            with contextlib.closing(self._rows([self._spans[name] for name in own], advance)) as rows:
                return {name: self._write(name, rows, names) for name in own}

        with progress(ranks, "embeddings", count, " samples") as advance:
            outcomes = ranks.on_all(lambda: write_own(advance))
        check_files_stayed(dataset, missing_before, ranks)
        if not all(ranks.gather(ranks.on_all(lambda: all(itertools.starmap(self._still_holds, outcomes.items()))))):
            raise StorageError(
                f"{dataset.sources[0]}: some of its files were away for a while. Run the same command again."
            )
        return outcomes

    def _rows(self, spans: list[range], advance: Callable[[int], None]) -> Generator[np.ndarray | str, None, None]:
        """Each sample's embeddings, or why it has none."""
        size = self.evaluation.batch_size
        asked = (span[start : start + size] for span in spans for start in range(0, len(span), size))
        with contextlib.ExitStack() as stack:
            if has_media := len(self._arrays) > 1:
                batches = stack.enter_context(contextlib.closing(iter(self.evaluation.loader(spans))))
            for samples in asked:
                advance(len(samples))
                yield from self._rows_of(samples, next(batches)) if has_media else self._text_rows(samples)

    def _rows_of(self, asked: range, batch: Batch) -> Rows:
        rows = {}
        if len(batch):
            media = embed_documents(self.encoder, batch, self.evaluation).cpu().numpy()
            text = self._embed_captions([info.tokens[0] if info.tokens else None for info in batch.info])
            text = [np.zeros(self._width, media.dtype) if row is None else row for row in text]
            rows = dict(zip(batch.samples.tolist(), np.stack([media, np.stack(text)], 1), strict=True))  # type: ignore[arg-type]
        reasons = (bad.reason for bad in batch.bad)
        return [rows[sample] if sample in rows else next(reasons) for sample in asked]

    def _text_rows(self, asked: range) -> Rows:
        stretches = self.evaluation.dataset.entries(asked.start, asked.stop)
        entries = [entry for _, of_part in stretches for entry in of_part]
        rows = self._embed_captions([entry.tokens(0).tolist() if entry.caption_count else None for entry in entries])
        return [
            entry.texts().problem or "no text that the model can read" if row is None else row[None]
            for entry, row in zip(entries, rows, strict=True)
        ]

    def _embed_captions(self, captions: list[list[int] | None]) -> list[np.ndarray | None]:
        codec, precision = self._codec, self.evaluation.precision
        readable = {at: ids for at, ids in enumerate(captions) if ids is not None and not codec.is_unreadable(ids)}
        if not readable:
            return [None] * len(captions)
        vectors = embed_tokens(self.encoder, list(readable.values()), codec.context_length, codec.pad_id, precision)
        return list(map(dict(zip(readable, vectors.cpu().numpy(), strict=True)).get, range(len(captions))))

    def _write(self, name: str, rows: Iterator[np.ndarray | str], names: SampleNames) -> dict[str, Any]:
        span, keys, bad = self._spans[name], list[str](), list[BadSample]()
        vectors = np.empty((len(self._arrays), len(span), self._width), "<f4")
        for part, entries in self.evaluation.dataset.entries(span.start, span.stop):
            for entry in entries:
                if isinstance(row := next(rows), str):
                    bad.append(BadSample(part.file.path, names.of(part, entry), row))
                else:
                    vectors[:, len(keys)] = row
                    keys.append(names.of(part, entry))
        outcome: dict[str, Any] = {"bad": len(bad), "missing": sum(sample.reason == MISSING for sample in bad)}
        outcome["trial"] = self._trial.tolist()
        outcome["example"] = [text[:500] for sample in bad[:1] for text in sample]
        arrays = {"key": np.array(keys, str)} | dict(zip(self._arrays, vectors[:, : len(keys)], strict=True))
        path = f"{self._folder}/{name}"
        with output_file(path) if fs.is_remote(path) else fs.atomic_write(Path(path)) as file:
            write_part(file, arrays, self._notes | {"part": outcome})
        return outcome

    def _finish(self, count: int) -> None:
        if self._is_folder:
            with output_file(f"{self._folder}/{EMBEDDINGS_LIST}") as file:
                file.write(
                    json.dumps({"version": VERSION, "rows": count, "parts": list(self._spans)}, indent=1).encode()
                )
        else:
            with output_file(self.output, Path(self._folder)) as file:
                join_parts(file, [Path(self._folder, name) for name in self._spans], self._notes)

    def _tidy(self, is_unwanted: Callable[[str], bool], disks: Disks | None) -> None:
        def tidy() -> None:
            for name in fs.children(self._folder):
                if re.fullmatch(EMBEDDINGS_PART, name) and is_unwanted(name):
                    remove(f"{self._folder}/{name}")
            if disks:
                for leftover in Path(self._folder).glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a kill
                    leftover.unlink()
                with contextlib.suppress(OSError):
                    Path(self._folder).rmdir()

        self._ranks.on_all(lambda: tidy() if (disks.leads if disks else self._ranks.is_first) else None)
