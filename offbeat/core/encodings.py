"""Telling a text's encoding from its first bytes."""

import codecs

_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_WINDOWS_1252 = "offbeat.windows-1252"


def codec_of(head: bytes) -> tuple[str, str]:
    """The encoding and the error handler to decode with."""
    for encoding, marks in _MARKS.items():
        if head.startswith(marks):
            return encoding, "strict"
    # Without a mark, UTF-16 shows in the zero byte that each digit and separator carries.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le", "strict"
    return "utf-8", _WINDOWS_1252


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


# Falling back byte by byte needs no second pass when the first accent comes late in a file.
codecs.register_error(_WINDOWS_1252, _as_windows_1252)
