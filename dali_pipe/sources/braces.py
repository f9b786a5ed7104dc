"""Brace patterns, such as shard-{000..999}.tar."""

import re

from dali_pipe.base.errors import InputError

_MAX_NAMES = 1_000_000
_TOKENS = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}|\{([A-Za-z])\.\.([A-Za-z])(?:\.\.-?\d+)?\}|[{,}]")


def expand_braces(pattern: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        if _count_names(pattern) > _MAX_NAMES:
            raise InputError(f"{pattern}: stands for more than {_MAX_NAMES:,} names. Give their folder, or a glob.")
        return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        raise InputError(f"{pattern}: its braces do not match, or are nested too deeply") from None


def _count_names(pattern: str) -> int:
    """Counted first, because braceexpand lists every range in memory before it yields a name."""
    finished, current = [0], [1]  # for each open brace: the names of its earlier alternatives, and of this one
    for token in _TOKENS.finditer(pattern):
        if token[1]:
            current[-1] *= abs(int(token[2]) - int(token[1])) // (int(token[3] or 1) or 1) + 1
        elif token[4]:
            current[-1] *= abs(ord(token[5]) - ord(token[4])) + 1
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
        elif len(current) > 1:
            finished[-1] += current.pop()
            if token[0] == ",":
                current.append(1)
            else:
                current[-1] *= finished.pop()
    return max(current)
