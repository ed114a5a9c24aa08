"""A policy on disk: JSON and safetensors, so that loading one runs no code from it.

It may name the user's own algorithm, encoder or embedding module, which are then imported.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.numpy

from offbeat._moved import formerly_here
from offbeat.core import plugins
from offbeat.core.documents import DocumentFormat
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec
from offbeat.core.uris import is_registered
from offbeat.errors import InputError

__getattr__ = formerly_here("offbeat.policy.policy")

DESCRIPTION_FILE, WEIGHTS_FILE = "policy.json", "weights.safetensors"


@dataclass(frozen=True)
class Description:
    algorithm: dict[str, Any]
    spec: DataSpec
    scalers: Scalers
    weights_file_sha256: str
    embedder: str | None = None


FORMAT = DocumentFormat("offbeat policy", 4, Description, oldest=1)
_SINCE_VERSION_4 = {"chunk": True}
_SINCE_VERSION_3 = {"action_fields": True, "limits": True, **_SINCE_VERSION_4}
_SINCE_VERSION_2 = {
    "spec": {
        "observations": {"filling", "derivation"},
        "statistics": {"fences"},
        **_SINCE_VERSION_3,
    },
    "scalers": {name: {"fences"} for name in ("obs", "action", "reward")},
}


def to_files(
    algorithm: dict[str, Any], spec: DataSpec, scalers: Scalers, embedder: str | None, arrays: Any
) -> dict[str, bytes]:
    weights = safetensors.numpy.save(arrays)
    description = Description(
        algorithm, spec, scalers, hashlib.sha256(weights).hexdigest(), embedder
    )
    return {WEIGHTS_FILE: weights, DESCRIPTION_FILE: _in_oldest_version(description)}


def _in_oldest_version(description: Description) -> bytes:
    """A release that reads only earlier versions has to refuse what it would act on wrongly."""
    spec, scaler = description.spec, description.scalers.obs
    space, fences = spec.observations, spec.statistics.fences or (scaler and scaler.fences)
    is_negated = any(field.column.startswith("-") for field in space.fields)
    if spec.chunk > 1:
        return FORMAT.dumps(description)
    if spec.has_rich_actions:
        return replace(FORMAT, version=3).dumps(description, {"spec": _SINCE_VERSION_4})
    if space.filling or space.derivation or space.is_empty or fences or is_negated:
        return replace(FORMAT, version=2).dumps(description, {"spec": _SINCE_VERSION_3})
    return replace(FORMAT, version=1).dumps(description, _SINCE_VERSION_2)


@contextmanager
def opened(files: Mapping[str, bytes], folder: str) -> Iterator[tuple[Description, dict[str, Any]]]:
    """The description and the arrays. A failure to make sense of them names the file."""
    description = FORMAT.loads(files[DESCRIPTION_FILE], f"{folder}/{DESCRIPTION_FILE}")
    if hashlib.sha256(files[WEIGHTS_FILE]).hexdigest() != description.weights_file_sha256:
        raise InputError(f"{folder}/{WEIGHTS_FILE}: the file is damaged, or is another policy's.")
    try:
        settings = description.algorithm
        for name in (settings.get("name"), settings.get("encoder"), description.embedder):
            if ":" in str(name):
                plugins.refuse_shipped_code(str(name), run_holding(Path(folder)) or Path(folder))
        yield description, safetensors.numpy.load(files[WEIGHTS_FILE])
    except (InputError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder}/{DESCRIPTION_FILE}: {error}") from None


def run_holding(folder: Path) -> Path | None:
    """The run that is or holds this policy or checkpoint, if there is one."""
    around = (folder, *folder.absolute().parents[:2])
    return next((each for each in around if (each / "progress.txt").exists()), None)


def folder_of(policy: str | os.PathLike[str]) -> Path:
    """A registered model is downloaded. The registry lies in a higher layer, so it goes by name."""
    if is_registered(policy):
        return Path(plugins.load("offbeat.tracking.registry:folder_of")(os.fspath(policy)))
    return Path(policy).expanduser()


def read_files(run: str | os.PathLike[str]) -> tuple[dict[str, bytes], str]:
    """A policy's files, and the folder that they were found in."""
    given = folder_of(run)
    folder = given if (given / DESCRIPTION_FILE).exists() else given / "policy"
    if not (folder / DESCRIPTION_FILE).exists():
        cause = "it holds no policy; did its job finish?" if given.exists() else "no such folder."
        raise InputError(f"{given}: {cause}")
    try:
        files = {name: (folder / name).read_bytes() for name in (DESCRIPTION_FILE, WEIGHTS_FILE)}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    return files, str(folder)


@contextmanager
def drafting(target: Path, suffix: str = "") -> Iterator[Path]:
    """Where to write a file or folder, which becomes the new `target` if the block succeeds."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target}: it already exists, and is never overwritten.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, f"draft{suffix}")
        yield draft
        draft.rename(target)
