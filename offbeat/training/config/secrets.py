"""Settings as they may be stored: in the run's folder, its checkpoints, its report and MLflow."""

import os
import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from offbeat.core.uris import public_uri
from offbeat.errors import SettingError

_MARKER = "<not stored: "
_SECRET = f"{_MARKER}secret>"
_REFERENCE = re.compile(r"\$\{env:(\w+)\}")
# Whole words of a name in snake case. A key is usually a column's, and a token usually a secret.
_SECRET_NAME = re.compile(
    r"""(secret|passw(or)?d)s?(_|$)|(^|_)(passphrase|credential|auth|authorization|cookie
    |(api|access|account|app|client|encryption|license|master|private|service|signing|ssh)_?key
    |(access|api|auth)token|(?<!pad_)(?<![be]os_)(?<!unk_)(?<!sep_)(?<!mask_)token)s?(_|$)|^key$""",
    re.VERBOSE,
)
# In NAME=VALUE, a long stretch with a digit. A column's name has underscores between its words.
_GENERATED_KEY = re.compile(r"(?i)(key|token)s?=\S*(?=[^\s_]*\d)[^\s_]{16}\S*$")
_URIS_OF_A_JOB = ("tracking_uri", "folder", "module_state", "prepare")  # they work without a login


class _FromEnvironment(str):
    reference: str  # the text as the user wrote it


def resolved(value: Any, path: tuple[str, ...] = ()) -> Any:
    """With each `${env:NAME}` filled in. A marker from a stored job is refused."""
    if type(value) is dict:
        return {key: resolved(each, (*path, str(key))) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(resolved(each, path) for each in value)
    if is_marker(value):
        advice = "Give the original settings again. A secret given as ${env:NAME} is remembered."
        raise SettingError(path, f"its value was not stored with the run. {advice}")
    if type(value) is not str or not (names := _REFERENCE.findall(value)):
        return value
    if unset := [name for name in names if name not in os.environ]:
        raise SettingError(path, f"the environment variable {unset[0]} is not set.")
    text = _FromEnvironment(_REFERENCE.sub(lambda found: os.environ[found[1]], value))
    text.reference = value
    return text


def without_secrets(value: Any, path: tuple[str, ...] = ()) -> Any:
    """As plain values, with a marker for each secret and for each object that is not plain."""
    if isinstance(value, Mapping):
        return {str(key): without_secrets(each, (*path, str(key))) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(each, path) for each in value]
    if isinstance(value, date) and path == ("holdout_after",):  # as YAML reads 2024-01-31
        return value.isoformat()
    if not isinstance(value, str | int | float | None):
        return f"{_MARKER}{type(value).__name__}>"
    where = ".".join(path)
    if not isinstance(value, str):
        return _SECRET if value and "passw" in where.lower() else value
    text = getattr(value, "reference", value)
    if _REFERENCE.search(text):  # which stands for the secret, unless a password is spelled out too
        return _SECRET if re.search(r"://[^/@]*:[^/@]+@", _REFERENCE.sub("", text)) else text
    if any(map(_is_secret_name, path)) or _GENERATED_KEY.search(f"{where}={text}"):
        return _SECRET
    is_whole = public_uri(text) == text or where.endswith(_URIS_OF_A_JOB)
    return public_uri(text) if is_whole else _SECRET


def is_marker(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_MARKER)


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return name.endswith("_KEY") or bool(_SECRET_NAME.search(words))
