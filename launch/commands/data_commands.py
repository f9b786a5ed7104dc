"""The commands that only read and write data."""

import json
import re
import sys

from dali_pipe.base.errors import InputError
from dali_pipe.base.team import ALONE
from dali_pipe.index.catalogue import report_problems
from dali_pipe.index.dataset import Dataset
from dali_pipe.index.division import Division
from dali_pipe.index.indexing import entry_name, make_indexer
from dali_pipe.media.image_transform import ImageTransform
from dali_pipe.selection.subsets import select
from dali_pipe.sources.discover import discover
from dali_pipe.sources.sets import single_sources
from dali_pipe.storage.handover import Disks
from dali_pipe.tools.inspection import Inspection, contact_sheet
from dali_pipe.tools.pack import Packer
from dali_pipe.tools.sheet import save_picture
from launch.parsing.settings import DataCommand, IndexSettings, InspectSettings, PackSettings
from trainer.data.opening import image_transform, make_transform, selection_of, source_options
from trainer.models.registry import Blueprint, resolve_model
from trainer.settings.config import ModelSettings


def _blueprint(settings: DataCommand) -> Blueprint:
    return resolve_model(
        ModelSettings(model=settings.model, context_length=settings.context_length, trust_code=settings.trust_code)
    )


def _open(settings: DataCommand, blueprint: Blueprint, workers: int | None = None) -> Dataset:
    options = source_options(settings, blueprint.spec)
    dataset = Dataset(settings.source, tokenizer := blueprint.tokenizer(), options, settings.index_dir, workers=workers)
    return select(dataset, selection_of(settings), tokenizer)


def run_inspect(settings: InspectSettings) -> None:
    blueprint = _blueprint(settings)
    inspection = Inspection(_open(settings, blueprint), image_transform(blueprint.spec, settings))
    for record in inspection.samples(settings.limit):
        if settings.jsonl:
            print(json.dumps(record))
    if not inspection.usable:
        raise InputError(f"{settings.source[0]}: no usable samples\n{inspection.summary()}")
    print(inspection.summary(), file=sys.stderr if settings.jsonl else sys.stdout)
    if settings.sheet:
        transform = make_transform(blueprint.spec, settings, settings)
        if not isinstance(transform, ImageTransform) or "width" not in inspection.measures:
            raise InputError("--sheet shows images, and this is audio")
        save_picture(contact_sheet(inspection.dataset, transform, settings.augment), settings.sheet)


def run_index(settings: IndexSettings) -> None:
    blueprint = _blueprint(settings)
    if settings.part is None:
        dataset = _open(settings, blueprint, settings.workers)
        print(f"indexed {len(dataset):,} samples in {len(dataset.parts):,} file(s); fingerprint {dataset.fingerprint}")
        return
    share = re.fullmatch(r"(\d+)/(\d+)", settings.part)
    if not share or int(share[1]) >= int(share[2]):
        raise InputError(f"--part takes I/N with I from 0 to N - 1, not {settings.part}")
    sets, options = single_sources(settings.source), source_options(settings, blueprint.spec)
    listings = [discover(single.source) for single in sets]
    parts = [(at, part) for at, listing in enumerate(listings) for part in listing.parts]
    parts, problems = parts[int(share[1]) :: int(share[2])], [line for of in listings for line in of.problems]
    for at, single in enumerate(sets):
        indexer = make_indexer(blueprint.tokenizer(), single.options(options), settings.index_dir)
        indexer.cache.use([single.source], [entry_name(indexer.key, part) for part in listings[at].parts])
        division = Division(indexer, Disks(ALONE, indexer.cache.folder), settings.workers)
        results = division.index([part for source, part in parts if source == at])
        problems += [result for result in results.values() if isinstance(result, str)]
    report_problems(problems)
    print(f"indexed {len(parts):,} file(s). When all parts are done, run this once without --part.")


def run_pack(settings: PackSettings) -> None:
    blueprint = _blueprint(settings)
    transform, folder = image_transform(blueprint.spec, settings), settings.output.rstrip("/")
    sizes = settings.shard_size, settings.shorter_side, settings.quality
    packer = Packer(_open(settings, blueprint, settings.workers), folder, transform, *sizes, blueprint.tokenizer())
    packed, bad = packer.run(settings.workers)
    if not packed:
        raise InputError(f"{settings.source[0]}: no usable samples; {folder}/left-out has the reasons")
    print(
        f"packed {packed:,} samples into {folder}" + (f"; left out {bad:,}, listed in {folder}/left-out" if bad else "")
    )
