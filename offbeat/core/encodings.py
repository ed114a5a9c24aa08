"""Telling a text's encoding from its first bytes."""

import codecs
import json

_WINDOWS_1252 = "offbeat.windows-1252"


def codec_of(head: bytes) -> tuple[str, str]:
    """The encoding and the error handler to decode with."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked, "strict"
    # Without a mark, UTF-16 shows in the zero byte that each digit and separator carries.
    # charset_normalizer looks for prose, so in a table it can take the wrong byte order.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le", "strict"
    return "utf-8", _WINDOWS_1252


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


# Falling back byte by byte needs no second pass when the first accent comes late in a file.
codecs.register_error(_WINDOWS_1252, _as_windows_1252)
