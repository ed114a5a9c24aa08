"""Telling a text's encoding from its first bytes."""

import codecs
import json

from charset_normalizer import from_bytes

_UNMARKED = ("utf_16_le", "utf_16_be")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WINDOWS_1252 = "offbeat.windows-1252"


def codec_of(head: bytes, named: str | None = None) -> tuple[str, str]:
    """The encoding and the error handler to decode with. A byte-order mark outranks `named`."""
    encoding: str = json.detect_encoding(head)  # by a byte-order mark or a Latin first character
    if encoding == "utf-8" and b"\0" in head:
        # It looks for prose, so it is not asked whether a table is in UTF-8 or in Windows-1252.
        found = from_bytes(head, cp_isolation=["utf_8", "cp1252", *_UNMARKED]).best()
        encoding = found.encoding if found and found.encoding in _UNMARKED else encoding
    # The names utf-16 and utf-32 leave the byte order open.
    if named and not head.startswith(_MARKS) and not encoding.replace("_", "-").startswith(named):
        encoding = named
    return encoding, _WINDOWS_1252 if not named and encoding == "utf-8" else "strict"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


# Falling back byte by byte needs no second pass when the first accent comes late in a file.
codecs.register_error(_WINDOWS_1252, _as_windows_1252)
