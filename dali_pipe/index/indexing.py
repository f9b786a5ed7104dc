"""Finding and building the index of one part. It is written atomically, so an interrupted build carries on."""

import collections
import dataclasses
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dali_pipe.base.errors import InputError, is_disk_full
from dali_pipe.base.hashing import digest
from dali_pipe.base.processes import on_inherited, usable_cores
from dali_pipe.index import index_file
from dali_pipe.index.index_file import MAX_CAPTIONS, Entries, IndexWriter, Summary
from dali_pipe.index.metadata import MetadataWriter
from dali_pipe.index.option_checks import check_options
from dali_pipe.index.tokens import TokenCodec, Tokenizer
from dali_pipe.sources import READING_VERSION, scan_samples
from dali_pipe.sources.discover import SourceFile
from dali_pipe.sources.record import Sample, Scan, SourceOptions
from dali_pipe.sources.sets import split_sources
from dali_pipe.storage import checksums, fs
from dali_pipe.storage.cache import Cache

_CHUNK = 1024
_RETOKENIZED, _STRETCH = 100_000, 16  # samples
TOKENIZATIONS = "tokenizations"  # a folder with an empty file for each that the cache has seen
_tokenizing = threading.Lock()


def reading_key(options: SourceOptions) -> str:
    chosen = {name: value for name, value in vars(options).items() if value not in (None, False)}
    chosen.pop("classes", None)  # which act through `class_words`
    return digest(index_file.VERSION, READING_VERSION, chosen)


def entry_name(key: str, part: SourceFile) -> str:
    """A changed file gets a new name, so that a job which still reads the old index is not disturbed."""
    return digest(key, part.path, part.stamp, part.split, part.notes, part.named_split)


@functools.lru_cache(4096)  # the feed asks on every read
def index_path(folder: Path, key: str, part: SourceFile, revision: int, tokenization: str) -> Path:
    """`revision` counts the rewrites that kept the file's size and time."""
    name = entry_name(key, part)
    return folder / name[:2] / f"{name}-{revision}.{tokenization}.index"


def beside(index: Path, kind: str) -> Path:
    """The "metadata" or the "unpacked" bytes, which all tokenizations share."""
    return index.with_name(f"{index.name.partition('.')[0]}.{kind}")


def files_of(index: Path) -> tuple[Path, Path, Path]:
    return beside(index, "unpacked"), beside(index, "metadata"), index


class Lookup(NamedTuple):
    """What a cache has of a part, and the name that a new index would take."""

    revision: int
    tokenization: str
    summary: Summary | None = None
    relative: Summary | None = None  # of an index with other tokens, whose texts spare reading the part


@dataclass
class Indexer:
    cache: Cache
    options: SourceOptions
    codec: TokenCodec
    part_count: int = 1  # of the set, over which the check of its tokens is spread
    shard_notes: dict[str, Any] = field(default_factory=dict, init=False)

    @functools.cached_property
    def key(self) -> str:
        return reading_key(self.options)

    @functools.cached_property
    def _tokenizations(self) -> list[str]:
        """Each is a tokenizer's fingerprint, and how often its ids have changed unseen by that. Ours come first."""
        known = {f"{self.codec.fingerprint}-0", *self.cache.names_in(self.cache.folder / TOKENIZATIONS)}
        return sorted(known, key=lambda name: (not name.startswith(self.codec.fingerprint), name))

    def note_tokenization(self, name: str) -> None:
        if not (path := self.cache.folder / TOKENIZATIONS / name).exists():
            with fs.cache_write(path):
                pass
        self.cache.push([path])

    def path(self, part: SourceFile, named: Summary | Lookup) -> Path:
        return index_path(self.cache.folder, self.key, part, named.revision, named.tokenization)

    def look_up(self, part: SourceFile, may_read: bool = True) -> Lookup:
        """With `may_read`, a file whose ctime has moved is compared with its checksums."""
        present = functools.cache(lambda: checksums.of_file(part.path))

        def is_current(path: Path, summary: Summary) -> bool:
            if summary.changed != part.changed and summary.checksums_at and may_read:
                return checksums.stored(path, summary.checksums_at, 0, part.size) == present()
            return summary.changed == part.changed

        for revision in itertools.count():
            taken, relative = set(), None
            for tokenization in self._tokenizations:
                self.cache.pull(files_of(path := self.path(part, Lookup(revision, tokenization))))
                if not (footer := index_file.read_summary(path)):
                    continue
                taken.add(tokenization)
                if is_current(path, summary := footer[0]._replace(revision=revision, tokenization=tokenization)):
                    is_ours = tokenization.startswith(self.codec.fingerprint)
                    if is_ours and self.has_current_tokens(path, summary):
                        return Lookup(revision, tokenization, summary)
                    relative = summary
                    if not is_ours:
                        break
            if relative or not taken:
                names = (f"{self.codec.fingerprint}-{number}" for number in itertools.count())
                free = next(name for name in names if name not in taken)
                return Lookup(revision, free, None, relative if relative and self._can_follow(relative) else None)
        raise AssertionError

    def _can_follow(self, relative: Summary) -> bool:
        """Tokens that a file holds for this tokenizer are in no other's index."""
        return not relative.findings.brings_tokens and self.codec.fingerprint not in relative.findings.tokenized_by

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
        with _tokenizing:  # one that draws at random gives other ids every time
            return (now := self.codec.encode(captions)) == stored or now != self.codec.encode(captions)

    def _scan(self, part: SourceFile, unpacked: BinaryIO) -> Scan:
        return Scan(part.path, self.options, unpacked, part.split, part.named_split, self.shard_notes)

    def add_metadata(self, part: SourceFile, index: Path) -> None:
        """For an index that has lost it."""
        with tempfile.TemporaryFile() as unpacked, fs.cache_write(beside(index, "metadata")) as file:
            writer = MetadataWriter(file)
            for chunk in _chunks(scan_samples(self._scan(part, unpacked))):
                writer.add(chunk)
            writer.flush()

    def build(
        self, part: SourceFile, lookup: Lookup, pool: Executor | None = None, advance: Callable[[int], object] = int
    ) -> Summary | str:
        """Or what is wrong with the part. A `pool` helps with the tokens, and `advance` hears counts of samples."""
        path = self.path(part, lookup)
        try:
            with fs.cache_write(path) as file:
                writer = IndexWriter(file)

                def write(chunks: Iterable[list[Sample]]) -> None:
                    for chunk, cut in self._tokenized(part.path, chunks, pool):
                        writer.add(chunk, cut)
                        advance(len(chunk))

                if lookup.relative:
                    summary = self._from_relative(part, lookup.relative, writer, write)
                else:
                    summary = self._from_source(part, path, writer, write)
        except InputError as error:
            return str(error)
        except OSError as error:
            if is_disk_full(error):
                raise
            return f"{part.path}: could not be indexed into {self.cache.folder} (see --index-dir): {error}"
        self.cache.push(files_of(path))
        return summary._replace(revision=lookup.revision, tokenization=lookup.tokenization)

    def _from_source(self, part: SourceFile, path: Path, writer: IndexWriter, write: Callable[..., None]) -> Summary:
        with fs.cache_write(beside(path, "metadata")) as columns:
            with fs.cache_write(beside(path, "unpacked"), is_kept_empty=False) as unpacked:
                scan, metadata = self._scan(part, unpacked), MetadataWriter(columns)
                write(map(metadata.add, _chunks(scan_samples(scan))))
                if not writer.samples and not scan.splits:
                    raise InputError(f"{part.path}: holds no samples")
                writer.add_further_files(list(scan.further_files.values()))
                sums = _checksums_as_scanned(part, scan)
            metadata.flush()
        return writer.finish(*index_file.describe_scan(scan, sorted(writer.labels), part.changed, sums), sums)

    def _from_relative(
        self, part: SourceFile, relative: Summary, writer: IndexWriter, write: Callable[..., None]
    ) -> Summary:
        path = self.path(part, relative)
        write(index_file.read_samples(path, relative, _CHUNK))
        for chunk in index_file.read_samples(path, relative.of_further_files(), _CHUNK):
            writer.add_further_files(chunk)
        sums = checksums.stored(path, relative.checksums_at, 0, part.size) if relative.checksums_at else b""
        if not (footer := index_file.read_summary(path)):
            raise FileNotFoundError(path)
        return writer.finish(relative._replace(changed=part.changed), footer[1], sums)

    def _tokenized(
        self, path: str, chunks: Iterable[list[Sample]], pool: Executor | None
    ) -> Iterator[tuple[list[Sample], int]]:
        pending: collections.deque[Future] = collections.deque()
        for chunk in chunks:
            if pool is None:
                yield self.tokenize(path, chunk)
                continue
            pending.append(pool.submit(on_inherited, Indexer.tokenize, path, chunk))
            if len(pending) > 2 * usable_cores():
                yield pending.popleft().result()
        for future in pending:
            yield future.result()

    def tokenize(self, path: str, chunk: list[Sample]) -> tuple[list[Sample], int]:
        """Give every sample its tokens and captions, and count the captions that were cut."""
        codec, plain = self.codec, []
        for sample in chunk:
            if not sample.tokens:
                del sample.captions[MAX_CAPTIONS:]
                plain.append(sample)
            elif not sample.tokenized_by:
                sample.tokens = [codec.adopt(ids, f"{path}, sample {sample.key}") for ids in sample.tokens]
                sample.captions = [codec.decode(ids) for ids in sample.tokens]
            elif not codec.is_identified or sample.tokenized_by != codec.fingerprint:
                plain.append(sample)
        with_roles = [(sample, sample.roles) for sample in chunk if sample.roles]
        captions = list(dict.fromkeys([caption for sample in plain for caption in sample.captions]))
        captions += {text: None for _, roles in with_roles for text in roles.texts}
        encoded = dict(zip(captions, codec.encode_many(captions), strict=True))
        for sample, roles in with_roles:
            sample.roles = roles._replace(tokens=[encoded[text] for text in roles.texts])
        for sample in plain:
            sample.tokens = list(map(encoded.__getitem__, sample.captions))
        full = (sample for sample in chunk if sample.tokens and max(map(len, sample.tokens)) == codec.context_length)
        pairs = (pair for sample in full for pair in zip(sample.captions, sample.tokens or [], strict=True))
        return chunk, codec.count_cut([caption for caption, ids in pairs if len(ids) == codec.context_length])


def make_indexer(tokenizer: Tokenizer, options: SourceOptions | None, index_dir: str | os.PathLike | None) -> Indexer:
    options = options or SourceOptions()
    check_options(options)
    if options.media_root:
        options = dataclasses.replace(options, media_root=split_sources(options.media_root)[0])
    return Indexer(Cache.at(index_dir), options, TokenCodec(tokenizer))


def _chunks(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    return iter(lambda: list(itertools.islice(samples, _CHUNK)), [])


def _checksums_as_scanned(part: SourceFile, scan: Scan) -> bytes:
    """None for a folder, whose media are read afresh, or for a remote file, whose version follows its content."""
    stat = fs.stat(part.path)
    if stat and stat.is_folder:
        return b""
    sums = b"" if fs.is_remote(part.path) else bytes(scan.checksums) or checksums.of_file(part.path)
    stat = fs.stat(part.path) if sums else stat
    if not stat or (stat.stamp, stat.changed) != (part.stamp, part.changed):
        raise InputError(f"{part.path}: changed while it was being indexed. Try again when nothing is writing to it.")
    return sums
