"""Telling the user about `SourceOptions` that cannot work, or that did nothing."""

import dataclasses
import logging
import re

from dali_pipe.base.errors import InputError
from dali_pipe.index.index_file import Findings
from dali_pipe.sources.columns import absent_captions, check_caption_shares
from dali_pipe.sources.record import SourceOptions

log = logging.getLogger("daliclip")


def chosen_options(options: SourceOptions) -> dict[str, str]:
    return {name: value for name, value in dataclasses.asdict(options).items() if value and isinstance(value, str)}


def check_options(options: SourceOptions) -> None:
    if options.caption_template and not re.search(r"\{c?\}", options.caption_template) and not options.is_format_1:
        raise InputError(f"--caption-template {options.caption_template!r} has no {{}} for the label")
    check_caption_shares(options.caption_column or "")
    try:
        "a".encode(options.encoding or "utf-8")
    except (LookupError, ValueError):
        raise InputError(f"--encoding {options.encoding}: no such encoding") from None


def report_option(option: str, value: str, sources: dict[str, dict[str, Findings]], borrowed: bool) -> None:
    """`sources` has the findings of each source's parts, by path. A column that no source has is an error.

    A `borrowed` option was chosen for other data, and need not apply to this.
    """
    setting = f"--{option.replace('_', '-')} {value!r}"
    is_used = any(option in findings.used for parts in sources.values() for findings in parts.values())
    for source, parts in sources.items() if option != "classes" else ():  # which no scan looks at
        seen = sorted({name for findings in parts.values() for name in findings.caption_fields})
        if option == "caption_column" and not borrowed and (absent := absent_captions(value, seen)):
            raise InputError(f"{source}: none of its samples has {absent[0]!r}, which {setting} names")
        if lacking := sum(findings.lacking.get(option, 0) for findings in parts.values()):
            fields = sorted({name for findings in parts.values() for name in findings.fields})[:30]
            problem = f"lack the field that {setting} names. They have {', '.join(map(repr, fields)) or 'none'}."
            if not is_used and not borrowed:
                raise InputError(f"{source}: its samples {problem}")
            if is_used:
                log.warning(f"{source}: {lacking:,} of its samples {problem}")
        elif not borrowed and not any(option in findings.used for findings in parts.values()):
            log.warning(f"{setting} has no effect on {source}")
