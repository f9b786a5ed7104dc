"""Building the indexes of parts, in parallel. Each is written atomically, so an interrupted build carries on."""

import collections
import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from dali_pipe.base.deadline import in_time
from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import forked_pool, on_inherited, usable_cores
from dali_pipe.index import index_file
from dali_pipe.index.index_file import MAX_CAPTIONS, Entries, IndexWriter, Summary
from dali_pipe.index.metadata import MetadataWriter, metadata_path
from dali_pipe.index.tokens import TokenCodec
from dali_pipe.sources import READING_VERSION, scan_samples
from dali_pipe.sources.discover import SourceFile
from dali_pipe.sources.record import Sample, Scan, SourceOptions
from dali_pipe.storage import checksums, fs
from dali_pipe.storage.transfer import Cache

_CHUNK = 1024
_RETOKENIZED, _STRETCH = 100_000, 16  # samples
_WORTH_A_POOL = 4 << 20  # bytes to index


def default_index_dir() -> Path:
    return Cache.at(None).folder


@functools.lru_cache(4096)  # the feed asks on every read
def index_path(folder: Path, cache_key: str, part: SourceFile, revision: int = 0) -> Path:
    """A changed file gets a new name, so that a job which still reads the old index is not disturbed.

    `revision` counts the rewrites that kept the file's size and time.
    """
    name = digest(cache_key, part.path, part.stamp, part.split, *filter(None, [part.notes, revision, part.named_split]))
    return folder / name[:2] / f"{name}.index"


@dataclass
class Indexer:
    folder: Path
    options: SourceOptions
    codec: TokenCodec
    url: str | None = None  # of the cache, if `folder` is only this machine's copy
    part_count: int = 1  # of the set, over which the check of its tokens is spread

    @property
    def cache_key(self) -> str:
        chosen = {name: value for name, value in vars(self.options).items() if value not in (None, False)}
        chosen.pop("classes", None)  # which act through `class_words`
        return digest(index_file.VERSION, READING_VERSION, chosen, self.codec.fingerprint)

    def _look_up(self, part: SourceFile, cache_key: str) -> tuple[int, Summary | None]:
        """The revision that indexes the part as it is now, or else the first that is free."""
        revision, present = 0, functools.cache(lambda: checksums.of_file(part.path))
        while existing := index_file.read_summary(path := index_path(self.folder, cache_key, part, revision)):
            summary = existing[0]
            if summary.changed != part.changed and summary.checksums_at:
                is_current = checksums.stored(path, summary.checksums_at, 0, part.size) == present()
            else:
                is_current = summary.changed == part.changed
            if is_current and self.has_current_tokens(path, summary):
                return revision, summary._replace(revision=revision)
            revision += 1
        return revision, None

    def has_current_tokens(self, path: Path, summary: Summary) -> bool:
        """A tokenizer of the user's may have changed where the fingerprint does not look, so it is asked again."""
        if self.codec.is_identified or summary.findings.brings_tokens:
            return True
        starts = range(0, summary.samples, _STRETCH)
        starts = starts[:: len(starts) * _STRETCH // max(_STRETCH, _RETOKENIZED // self.part_count) + 1]
        stretches = (Entries(str(path), summary.records_at, at, min(at + _STRETCH, summary.samples)) for at in starts)
        entries = [entry for stretch in stretches for entry in stretch]
        captions = [caption for entry in entries for caption in entry.texts().captions]
        stored = [entry.tokens(at).tolist() for entry in entries for at in range(entry.caption_count)]
        # One that draws at random gives other ids every time.
        return (now := self.codec.encode(captions)) == stored or now != self.codec.encode(captions)

    def add_metadata(self, part: SourceFile, index: Path) -> None:
        """For an index that has lost it."""
        with tempfile.TemporaryFile() as unpacked, fs.cache_write(metadata_path(index)) as file:
            writer = MetadataWriter(file)
            for sample in scan_samples(Scan(part.path, self.options, unpacked, part.split, part.named_split)):
                writer.add([sample])
            writer.flush()

    def build_missing(self, parts: list[SourceFile], workers: int | None = None) -> dict[SourceFile, Summary | str]:
        """The summary of each part, or what is wrong with it."""
        results: dict[SourceFile, Summary | str] = {}
        cache_key = self.cache_key
        missing: dict[SourceFile, int] = {}
        shared, indexes = (
            Cache(self.folder, self.url),
            (index_path(self.folder, cache_key, part) for part in parts if self.url),
        )
        files = [(index.with_suffix(".unpacked"), metadata_path(index), index) for index in indexes]
        shared.pull(*files)
        for part in dict.fromkeys(parts):
            revision, summary = self._look_up(part, cache_key)
            if summary:
                results[part] = summary
            else:
                missing[part] = revision
        workers = workers or usable_cores()
        with contextlib.ExitStack() as stack:
            stack.callback(shared.push, *files)
            pool = None
            if workers > 1 and sum(part.size for part in missing) > _WORTH_A_POOL:
                pool = stack.enter_context(forked_pool(workers, self))
            if pool and len(missing) >= min(workers, 4):
                futures = {pool.submit(on_inherited, Indexer.build, part, missing[part]): part for part in missing}
                done = in_time(as_completed(futures), "indexing")
                for future in tqdm(done, "indexing", len(futures), unit=" files", disable=None, delay=1):
                    results[futures[future]] = future.result()
            else:
                with tqdm(desc="indexing", unit=" samples", disable=None, delay=1) as progress:
                    for part in in_time(missing, "indexing"):
                        results[part] = self.build(part, missing[part], pool, progress)
        return results

    def build(
        self, part: SourceFile, revision: int = 0, pool: Executor | None = None, progress: tqdm | None = None
    ) -> Summary | str:
        path = index_path(self.folder, self.cache_key, part, revision)
        try:
            with (
                fs.cache_write(path) as file,
                fs.cache_write(path.with_suffix(".unpacked")) as unpacked,
                fs.cache_write(metadata_path(path)) as columns,
            ):
                scan = Scan(part.path, self.options, unpacked, part.split, part.named_split)
                writer = IndexWriter(file)
                for chunk, cut in self._tokenized_chunks(scan, MetadataWriter(columns), pool):
                    for sample in chunk:
                        writer.add(sample)
                    writer.cut_captions += cut
                    if progress is not None:
                        progress.update(len(chunk))
                summary = writer.finish(scan, part.changed, _checksums_as_scanned(part))
                if not summary.samples and not scan.splits:
                    raise InputError(f"{part.path}: holds no samples")
                nothing_unpacked = not unpacked.seek(0, os.SEEK_END)
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"{part.path}: could not be indexed into {self.folder} (see --index-dir): {error}"
        if nothing_unpacked:
            path.with_suffix(".unpacked").unlink(missing_ok=True)
        return summary._replace(revision=revision)

    def _tokenized_chunks(
        self, scan: Scan, metadata: MetadataWriter, pool: Executor | None
    ) -> Iterator[tuple[list[Sample], int]]:
        samples = scan_samples(scan)
        pending: collections.deque[Future] = collections.deque()
        while chunk := list(itertools.islice(samples, _CHUNK)):
            metadata.add(chunk)
            if pool is None:
                yield self.tokenize(scan.path, chunk)
                continue
            pending.append(pool.submit(on_inherited, Indexer.tokenize, scan.path, chunk))
            if len(pending) > 2 * usable_cores():
                yield pending.popleft().result()
        metadata.flush()
        for future in pending:
            yield future.result()

    def tokenize(self, path: str, chunk: list[Sample]) -> tuple[list[Sample], int]:
        """Give every sample its tokens and captions, and count the captions that were cut."""
        codec = self.codec
        for sample in chunk:
            if not sample.tokens:
                del sample.captions[MAX_CAPTIONS:]
        trusted = (None, codec.fingerprint) if codec.is_identified else (None,)
        plain = [sample for sample in chunk if not sample.tokens or sample.tokenized_by not in trusted]
        for sample in chunk:
            if sample.tokens and not sample.tokenized_by:
                sample.tokens = [codec.adopt(ids, f"{path}, sample {sample.key}") for ids in sample.tokens]
                sample.captions = [codec.decode(ids) for ids in sample.tokens]
        captions = list(dict.fromkeys(caption for sample in plain for caption in sample.captions))
        captions += {text: None for sample in chunk if sample.roles for text in sample.roles.texts}
        encoded = dict(zip(captions, codec.encode(captions), strict=True))
        for sample in chunk:
            if sample.roles:
                sample.roles = sample.roles._replace(tokens=[encoded[text] for text in sample.roles.texts])
        for sample in plain:
            sample.tokens = [encoded[caption] for caption in sample.captions]
        pairs = (pair for sample in chunk for pair in zip(sample.captions, sample.tokens or [], strict=True))
        return chunk, codec.count_cut([caption for caption, ids in pairs if len(ids) == codec.context_length])


def _checksums_as_scanned(part: SourceFile) -> bytes:
    """None for a folder, whose media are read afresh, or for a remote file, whose version follows its content."""
    stat = fs.stat(part.path)
    if stat and stat.is_folder:
        return b""
    sums = b"" if fs.is_remote(part.path) else checksums.of_file(part.path)
    stat = fs.stat(part.path) if sums else stat
    if not stat or (stat.stamp, stat.changed) != (part.stamp, part.changed):
        raise InputError(f"{part.path}: changed while it was being indexed. Try again when nothing is writing to it.")
    return sums
