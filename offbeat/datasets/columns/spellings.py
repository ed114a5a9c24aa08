"""The ways that numbers, lists and maps are written as text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offbeat.core.preprocessing import MISSING_WORDS

_THOUSANDS_SPACE = "[ '\u00a0\u202f]"  # as French and Swiss exports have it
_DIGITS = rf"(\d+|[1-9]\d{{0,2}}({_THOUSANDS_SPACE}\d{{3}})+)"
NUMBER = rf"^[+\-\x{{2212}}]?(({_DIGITS}\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)$"
_AMOUNT = r"^[^\pL\d]{0,3}\d[\d.,\s]*([^\pL\d]?\s?\pL{0,3})$"  # such as $5, 12% or 3,5 kg
PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0"
WHOLE = rf"^[\[( ]*[+\-\x{{2212}}]?{_DIGITS}[\]) ]*$"
LIST = r"^(array|tensor)?[\[(][\[(\s\"']*([-+.\d\])]|np\.|(nan|inf|null)\b)"
MISSING = "|".join(map(re.escape, filter(None, MISSING_WORDS)))
LIST_WITH_GAPS = rf"^[\[\s]*(([-+.\de]+|{MISSING})([\[\],;\s]+|$))*\]*$"
# [1,5 2,5] may be two numbers or four, and an accountant's (5) is negative.
_TIGHT_COMMA, _LOOSE_SEPARATOR = r"\d,\d", r"\d(\s+|\s*;\s*|,\s+)[-+\d]"
_BRACKETED = r"^\(\s*[\d.]+\s*\)$"
_LIST_NOISE = r"np\.(float|int)\d+|array|tensor|,\s*dtype=[\w.]+"
_LIST_PUNCTUATION = r"[\[\](),;\"'\s]+"
TRUTHS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
SAMPLE_ROWS = 1000


def count_numbers(words: Sequence[str]) -> int:
    """How many of the words are numbers, with or without a unit."""
    return int(matches(pa.array(words, pa.string()), f"{NUMBER}|{_AMOUNT}").true_count)


def parsed_numbers(array: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return array.cast(pa.float64())
    words = pc.replace_substring(pc.utf8_lower(array), "\u2212", "-")
    sound = pc.if_else(pc.match_substring_regex(words, NUMBER), words, None)
    return pc.replace_substring_regex(sound, _THOUSANDS_SPACE, "").cast(pa.float64())


def ambiguous(array: pa.Array) -> pa.Array:
    mixed = pc.and_(matches(array, _TIGHT_COMMA), matches(array, _LOOSE_SEPARATOR))
    mixed = pc.and_not(mixed, pc.match_substring(array, "."))
    return pc.or_(mixed, matches(array, _BRACKETED))


def split_lists(array: pa.Array) -> pa.Array:
    bare = pc.replace_substring_regex(array, _LIST_NOISE, "")
    spaced = pc.replace_substring_regex(bare, _LIST_PUNCTUATION, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spaced))


def text_shape(text: str) -> tuple[int, ...]:
    with suppress(ValueError, RecursionError):
        return np.shape(json.loads(text))
    return (len(split_lists(pa.array([text]))[0]),)


def parsed_maps(array: pa.Array) -> pa.Array:
    """JSON objects written as text, as a column of maps whose values are text again."""

    def entries(text: str | None) -> Any:
        with suppress(TypeError, ValueError, AttributeError, RecursionError):
            return [
                (key, value if value is None or isinstance(value, str) else json.dumps(value))
                for key, value in json.loads(text or "").items()
            ]
        return None

    return pa.array(map(entries, array.to_pylist()), pa.map_(pa.string(), pa.string()))


def matches(array: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(array, pattern, ignore_case=True)


def mostly(array: pa.Array, pattern: str, share: float = 0.5) -> bool:
    sample = array.drop_null()[:SAMPLE_ROWS]
    return len(sample) > 0 and matches(sample, pattern).true_count >= share * len(sample)


def loosely(word: str) -> str:
    """Without its case, character width, spacing or a full stop."""
    return "".join(normalize("NFKC", word).casefold().rstrip(".").split())
