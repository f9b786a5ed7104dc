"""Building the indexes of parts, in parallel. Each is written atomically, so an interrupted build carries on."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from dali_pipe import index_file, storage
from dali_pipe.errors import InputError
from dali_pipe.hashing import digest
from dali_pipe.index_file import IndexWriter, Summary
from dali_pipe.processes import die_with_parent, usable_cores
from dali_pipe.sources import scan_samples
from dali_pipe.sources.discover import Found
from dali_pipe.sources.record import Sample, Scan, SourceOptions
from dali_pipe.tokens import TokenCodec

_CHUNK = 1024
_WORTH_A_POOL = 4 << 20  # bytes to index


def default_index_dir() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("DALICLIP_INDEX_DIR") or cache / "daliclip")


@functools.lru_cache(4096)  # the feed asks on every read
def index_path(folder: Path, recipe: str, part: Found) -> Path:
    """A changed file gets a new name, so that a job which still reads the old index is not disturbed."""
    name = digest(recipe, part.path, part.stamp, part.split)
    return folder / name[:2] / f"{name}.index"


@dataclass
class Indexer:
    folder: Path
    options: SourceOptions
    codec: TokenCodec

    @property
    def recipe(self) -> str:
        chosen = {name: value for name, value in dataclasses.asdict(self.options).items() if value not in (None, False)}
        return digest(index_file.VERSION, chosen, self.codec.fingerprint)

    def build_missing(self, parts: list[Found], workers: int | None = None) -> dict[Found, Summary | str]:
        """The summary of each part, or what is wrong with it."""
        results: dict[Found, Summary | str] = {}
        recipe = self.recipe
        for part in parts:
            if existing := index_file.read_summary(index_path(self.folder, recipe, part)):
                results[part] = existing[0]
        missing = [part for part in dict.fromkeys(parts) if part not in results]
        workers = workers or usable_cores()
        with contextlib.ExitStack() as stack:
            pool = None
            if workers > 1 and sum(part.size for part in missing) > _WORTH_A_POOL:
                # Forked workers inherit the tokenizer, which may be slow to import and impossible to pickle.
                fork = multiprocessing.get_context("fork")
                pool = ProcessPoolExecutor(workers, fork, _start_worker, (self, os.getpid()))
                stack.callback(pool.shutdown, cancel_futures=True)
            if pool and len(missing) >= min(workers, 4):
                futures = {pool.submit(_build_in_worker, part): part for part in missing}
                for future in tqdm(
                    as_completed(futures), "indexing", len(futures), unit=" files", disable=None, delay=1
                ):
                    results[futures[future]] = future.result()
            else:
                with tqdm(desc="indexing", unit=" samples", disable=None, delay=1) as progress:
                    results |= {part: self.build(part, pool, progress) for part in missing}
        return results

    def build(self, part: Found, pool: Executor | None = None, progress: tqdm | None = None) -> Summary | str:
        path = index_path(self.folder, self.recipe, part)
        try:
            with storage.atomic_write(path) as file, storage.atomic_write(path.with_suffix(".unpacked")) as unpacked:
                scan = Scan(part.path, self.options, unpacked, part.split)
                writer = IndexWriter(file)
                for chunk, cut in self._tokenized_chunks(scan, pool):
                    for sample in chunk:
                        writer.add(sample)
                    writer.cut_captions += cut
                    if progress is not None:
                        progress.update(len(chunk))
                summary = writer.finish(scan)
                if not summary.samples:
                    raise InputError(f"{part.path}: holds no samples")
                nothing_unpacked = not unpacked.seek(0, os.SEEK_END)
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"{part.path}: could not be indexed into {self.folder} (see --index-dir): {error}"
        if nothing_unpacked:
            path.with_suffix(".unpacked").unlink(missing_ok=True)
        return summary

    def _tokenized_chunks(self, scan: Scan, pool: Executor | None) -> Iterator[tuple[list[Sample], int]]:
        samples = scan_samples(scan)
        pending: collections.deque[Future] = collections.deque()
        while chunk := list(itertools.islice(samples, _CHUNK)):
            if pool is None:
                yield self.tokenize(scan.path, chunk)
                continue
            pending.append(pool.submit(_tokenize_in_worker, scan.path, chunk))
            if len(pending) > 2 * usable_cores():
                yield pending.popleft().result()
        for future in pending:
            yield future.result()

    def tokenize(self, path: str, chunk: list[Sample]) -> tuple[list[Sample], int]:
        """Give every sample its tokens and captions, and count the captions that were cut."""
        codec = self.codec
        plain = [
            sample for sample in chunk if not sample.tokens or sample.tokenized_by not in (None, codec.fingerprint)
        ]
        for sample in chunk:
            if sample.tokens and not sample.tokenized_by:
                sample.tokens = [codec.adopt(ids, f"{path}, sample {sample.key}") for ids in sample.tokens]
                sample.captions = [codec.decode(ids) for ids in sample.tokens]
        captions = list(dict.fromkeys(caption for sample in plain for caption in sample.captions))
        encoded = dict(zip(captions, codec.encode(captions), strict=True))
        for sample in plain:
            sample.tokens = [encoded[caption] for caption in sample.captions]
        pairs = (pair for sample in chunk for pair in zip(sample.captions, sample.tokens or [], strict=True))
        return chunk, codec.count_cut([caption for caption, ids in pairs if len(ids) == codec.context_length])


_worker_indexer: Indexer


def _start_worker(indexer: Indexer, parent: int) -> None:
    global _worker_indexer
    _worker_indexer = indexer
    die_with_parent(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # the parent's OpenMP pool did not survive the fork


def _build_in_worker(part: Found) -> Summary | str:
    return _worker_indexer.build(part)


def _tokenize_in_worker(path: str, chunk: list[Sample]) -> tuple[list[Sample], int]:
    return _worker_indexer.tokenize(path, chunk)
