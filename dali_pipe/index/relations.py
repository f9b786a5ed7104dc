"""Which queries and documents a set has, which of them belong together, and each sample's negatives.

One pass over the index finds them. They are kept in the cache as arrays, in which a row is a sample's number in
`Dataset.with_further_files`, and each distinct text and image has a number of its own.
"""

import contextlib
import functools
import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest, digest_of_array
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.identity import document_id, image_id, stretches
from dali_pipe.index.index_file import name_to_id
from dali_pipe.sources.record import Roles
from dali_pipe.storage import fs

VERSION = 1
MOST_ROWS = 20_000_000
ABSENT = -1
_UNSELECTED = 1e-20  # the weight of a relevant pair that is left out: it is neither learnt nor pushed apart


class Relations:
    """Of the selected samples. Travels to the feed's process, where its arrays are mapped again."""

    def __init__(self, dataset: Dataset) -> None:
        if (rows := dataset.total("samples")) > MOST_ROWS:
            raise InputError(
                f"{dataset.sources[0]}: grades, titles and negatives are for at most {MOST_ROWS:,} rows, and this data "
                f"has {rows:,}"
            )
        name = digest(VERSION, list(map(dataset.name_of, dataset.parts)), dataset.fingerprint)
        dataset.cache.use(dataset.sources, [name])
        self._folder = dataset.cache.folder / "relations" / name
        self.rows = dataset.with_further_files()
        if not (self._folder / "about.json").exists():
            _store(self._folder, *_relate(dataset, self.rows))
        self.about: dict[str, Any] = json.loads((self._folder / "about.json").read_bytes())
        self.samples = dataset.view(self._folder / "positives.npy", self.about["positives"])  # those that are drawn
        self.images = self.rows.view(self._folder / "image_rows.npy", self.about["images"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_arrays"}

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in self._folder.glob("*.npy")}

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def listed(self, name: str, owner: int) -> np.ndarray:
        starts = self._arrays[f"{name}_starts"]
        return self._arrays[name][starts[owner] : starts[owner + 1]]

    def weights(self, documents: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """0 unless the data calls them relevant. `documents` end in their two ids, and the rest broadcasts."""
        places = _places(self["pairs"], documents * self.about["queries"] + queries[..., None])
        return np.where(places == ABSENT, 0, self["pair_weights"][places]).max(-1)


def _places(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    places = ordered.searchsorted(wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, ABSENT) if len(ordered) else np.full(wanted.shape, ABSENT)


def _first_with(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    distinct, firsts = np.unique(values, return_index=True)
    return np.append(firsts, ABSENT)[_places(distinct, wanted)]


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Equal where all columns are."""
    return np.unique(np.stack(columns, 1), axis=0, return_inverse=True)[1].ravel()


def _lists(name: str, owners: np.ndarray, items: np.ndarray, count: int) -> dict[str, np.ndarray]:
    order = np.argsort(owners, kind="stable")
    return {name: items[order], f"{name}_starts": owners[order].searchsorted(np.arange(count + 1))}


def _read(rows: Dataset) -> tuple[dict[str, np.ndarray], list[bytes]]:
    """Columns with a value for each row, flat lists of (row, item), and the distinct texts' tokens."""
    columns: dict[str, array] = defaultdict(lambda: array("q"))
    texts: dict[bytes, int] = {}
    grades = array("d")

    def text(ids: Any) -> int:
        return texts.setdefault(array("i", ids).tobytes(), len(texts))

    for row, (part, entry) in enumerate(sample for stretch in stretches(rows) for sample in stretch):
        stored, image, document = entry.texts(), image_id(rows, row, part, entry), document_id(rows, row, part, entry)
        roles = Roles(*stored.roles)
        folder, file, source = map(name_to_id, (part.summary.base, part.file.path, str(part.source)))
        key, is_log = name_to_id(stored.key), "queries" in part.summary.findings.roles
        of_row = {
            "image": image,
            "document": document,
            "group": rows.identities(row, part, entry)[1] if entry.pair_id and not is_log else document,
            "title": text(roles.tokens[0]) if roles.title else ABSENT,
            "name": entry.media_id and entry.media_id ^ folder,
            "key_in_file": key ^ file,
            "key": key ^ source,
            "source": part.source,
            "is_log": is_log,
            "is_only_a_document": is_log and not (entry.caption_count or stored.problem),
            "has_text": any(stored.captions) or not roles.query_media,
        }
        for name, value in of_row.items():
            columns[name].append(value)
        grades.append(np.nan if isinstance(roles.grade, str) else roles.grade)
        for at in range(entry.caption_count):
            columns["captions"].extend([row, text(entry.tokens(at))])
        for ids in roles.tokens[bool(roles.title) :]:
            columns["negative_texts"].extend([row, text(ids)])
        for name, references in (("query_rows", [roles.query_media]), ("negative_rows", roles.negative_media)):
            for reference in map(name_to_id, filter(None, references)):
                columns[name].extend([row, reference ^ folder, reference ^ file, reference ^ source])
    widths = {"captions": 2, "negative_texts": 2, "query_rows": 4, "negative_rows": 4}
    lists = {name: np.array(columns.pop(name, ()), np.int64).reshape(-1, width).T for name, width in widths.items()}
    return {name: np.array(column) for name, column in columns.items()} | lists | {"grade": np.array(grades)}, list(
        texts
    )


def _resolved(read: dict[str, np.ndarray], references: np.ndarray, samples: int) -> np.ndarray:
    """A sample's file or key comes before a further file, and its own part's key before another's."""
    _, by_name, in_file, by_key = references
    rows = np.full(len(by_name), ABSENT)
    for column, wanted in (("name", by_name), ("key_in_file", in_file), ("key", by_key)):
        rows = np.where(rows == ABSENT, _first_with(read[column][:samples], wanted), rows)
    return np.where(rows == ABSENT, _first_with(read["name"], by_name), rows)


def _relate(dataset: Dataset, rows: Dataset) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    (read, texts), count, samples = _read(rows), len(rows), dataset.total("samples")
    is_chosen, grades, images = np.isin(np.arange(count), dataset.in_whole()), read["grade"], read["image"]
    documents = np.unique(np.stack([read["document"], read["group"]], 1), return_inverse=True)[1].reshape(-1, 2)
    query_rows = np.full(count, ABSENT)
    query_rows[read["query_rows"][0]] = _resolved(read, read["query_rows"], samples)
    owners, captions = read["captions"]
    by_image = len(texts) + _numbered(captions, images[query_rows[owners]])
    queries = np.where(query_rows[owners] == ABSENT, captions, by_image)
    query_count = int(queries.max(initial=len(texts))) + 1

    # Weights average 1 in each source, so that the scale of its grades does not change the rate of learning.
    is_positive, sources = is_chosen & (grades > 0), read["source"]
    totals, counts = (np.bincount(sources, np.where(is_positive, of, 0)) for of in (grades, 1))
    weights = grades / np.where(counts, totals / counts.clip(1), 1)[sources]
    linked = is_positive[owners]
    known = (grades[owners] > 0) & np.isin(queries, queries[is_chosen[owners]])
    keys = (documents[owners[known]] * query_count + queries[known, None]).ravel()
    pairs, of_pair = np.unique(keys, return_inverse=True)
    of_known = np.where(is_chosen, weights, _UNSELECTED)[owners[known]]
    np.maximum.at(pair_weights := np.zeros(len(pairs), np.float32), of_pair, np.repeat(of_known, 2))

    def are_relevant(document_rows: np.ndarray, of_queries: np.ndarray) -> np.ndarray:
        return (_places(pairs, documents[document_rows] * query_count + of_queries[:, None]) != ABSENT).any(1)

    def is_held_out(values: np.ndarray, of_rows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        return np.isin(wanted, values[of_rows < samples]) & ~np.isin(wanted, values[is_chosen[of_rows]])

    first_queries = np.append(queries, ABSENT)[_first_with(owners, np.arange(count))]
    of_text, negative_texts = read["negative_texts"]
    kept_texts = is_chosen[of_text] & ~are_relevant(of_text, negative_texts)
    kept_texts &= ~is_held_out(captions, owners, negative_texts)
    of_row, negative_rows = read["negative_rows"][0], _resolved(read, read["negative_rows"], samples)
    kept_rows = is_chosen[of_row] & (negative_rows != ABSENT) & ~are_relevant(negative_rows, first_queries[of_row])
    # A log holds out queries, and its documents are the corpus for all of them.
    kept_rows &= (read["is_log"][of_row] > 0) | ~is_held_out(images, np.arange(count), images[negative_rows])
    zeros = np.flatnonzero(is_chosen & (grades == 0) & (first_queries != ABSENT))
    lonely = zeros[~np.isin(first_queries[zeros], queries[linked])]
    zeros = zeros[~are_relevant(zeros, first_queries[zeros])]
    zeros = zeros[np.unique(_numbered(first_queries[zeros], documents[zeros, 0]), return_index=True)[1]]

    in_corpus = np.flatnonzero((is_chosen | (read["is_log"] > 0))[:samples])  # so validation shares their features
    used = np.concatenate([in_corpus, negative_rows[kept_rows], query_rows[is_chosen]])
    image_rows = np.sort(_first_with(images, np.unique(images[used[used != ABSENT]])))
    arrays = {
        # Those with no grade are counted when they are drawn.
        "positives": np.flatnonzero(is_chosen & (grades != 0) & (read["is_only_a_document"] == 0)),
        "is_only_a_document": read["is_only_a_document"] > 0,
        "is_graded": ~np.isnan(grades),
        "documents": documents,
        "titles": read["title"],
        "has_text": read["has_text"] > 0,
        "query_rows": query_rows,
        "image_rows": image_rows,
        "images": _first_with(images[image_rows], images),
        "pairs": pairs,
        "pair_weights": pair_weights,
        "without_positive": lonely[np.unique(first_queries[lonely], return_index=True)[1]],
        "tokens": np.frombuffer(b"".join(texts), np.int32),
        "tokens_starts": np.cumsum([0, *(len(ids) // 4 for ids in texts)]),
        **_lists("captions", owners, captions, count),
        **_lists("queries", owners, queries, count),
        **_lists("negative_texts", of_text[kept_texts], negative_texts[kept_texts], count),
        **_lists("negative_rows", of_row[kept_rows], negative_rows[kept_rows], count),
        **_lists("judged_negatives", first_queries[zeros], zeros, query_count),
    }
    if not linked.any():
        raise InputError(f"{dataset.sources[0]}: no row has both a query and a grade above 0{_first_problem(dataset)}")
    about = {
        "texts": len(texts),
        "queries": query_count,
        "negative_captions": float(is_positive[of_text[kept_texts]].sum() / is_positive.sum()),
        "negative_media": float(is_positive[of_row[kept_rows]].sum() / is_positive.sum()),
        "judged_negatives": int(np.isin(first_queries[zeros], queries[linked]).sum()),
    }
    named = {"positives": "positives", "images": "image_rows", "tokens": "tokens"}
    return arrays, about | {name: digest_of_array(arrays[of]) for name, of in named.items()}


def _first_problem(dataset: Dataset) -> str:
    with contextlib.suppress(StopIteration):
        entry = next(entry for _, entry in dataset.spread(1000) if isinstance(entry.roles().grade, str))
        return f". For example {entry.texts().key}: {entry.roles().grade}"
    return ""


def _store(folder: Path, arrays: dict[str, np.ndarray], about: dict[str, Any]) -> None:
    for name, values in arrays.items():
        with fs.cache_write(folder / f"{name}.npy") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(values))
            file.write(values.tobytes())
    with fs.cache_write(folder / "about.json") as file:
        file.write(json.dumps(about).encode())
