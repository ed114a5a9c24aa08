"""A policy on disk: JSON and safetensors, so that loading one runs no code from it.

It may name the user's own algorithm, encoder or embedding module, which are then imported.
"""

import hashlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from torch import nn

from offbeat.algos.registry import from_settings, to_settings
from offbeat.core import plugins
from offbeat.core.documents import DocumentFormat
from offbeat.core.frozen import FrozenModule, widened
from offbeat.core.scalers import Scalers
from offbeat.core.spec import DataSpec
from offbeat.errors import InputError
from offbeat.policy.policy import Policy

logger = logging.getLogger(__name__)

DESCRIPTION_FILE, WEIGHTS_FILE = "policy.json", "weights.safetensors"
_EMBEDDER = "(embedder)."  # before its weights' names


@dataclass(frozen=True)
class _Description:
    algorithm: dict[str, Any]
    spec: DataSpec
    scalers: Scalers
    weights_file_sha256: str
    embedder: str | None = None


_FORMAT = DocumentFormat("offbeat policy", 1, _Description)


def policy_files(policy: Policy) -> dict[str, bytes]:
    state = policy.weights()
    if policy.embedder:
        own = policy.embedder.module.state_dict(prefix=_EMBEDDER)
        state |= {name: widened(tensor).numpy().copy() for name, tensor in own.items()}
    weights = safetensors.numpy.save(state)
    checksum = hashlib.sha256(weights).hexdigest()
    embedder = plugins.name_of(policy.embedder.spec) if policy.embedder else None
    description = _Description(
        to_settings(policy.algorithm), policy.spec, policy.scalers, checksum, embedder
    )
    return {WEIGHTS_FILE: weights, DESCRIPTION_FILE: _FORMAT.dumps(description)}


def policy_from_files(files: Mapping[str, bytes], folder: str) -> Policy:
    description = _FORMAT.loads(files[DESCRIPTION_FILE], f"{folder}/{DESCRIPTION_FILE}")
    if hashlib.sha256(files[WEIGHTS_FILE]).hexdigest() != description.weights_file_sha256:
        raise InputError(f"{folder}/{WEIGHTS_FILE}: the file is damaged, or is another policy's.")
    try:
        settings = description.algorithm
        for name in (settings.get("name"), settings.get("encoder"), description.embedder):
            if ":" in str(name):
                plugins.refuse_shipped_code(str(name), _run_of(Path(folder)))
        algorithm, state = from_settings(settings), safetensors.numpy.load(files[WEIGHTS_FILE])
        embedder = None
        if description.embedder:
            names = [name for name in state if name.startswith(_EMBEDDER)]
            own = {name.removeprefix(_EMBEDDER): state.pop(name) for name in names}
            embedder = FrozenModule(plugins.load(description.embedder, nn.Module), own)
        return Policy.from_weights(
            algorithm, description.spec, state, description.scalers, embedder
        )
    except (InputError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"{folder}/{DESCRIPTION_FILE}: {error}") from None


def _run_of(folder: Path) -> Path:
    """The run that holds this policy or checkpoint, if one does."""
    around = [folder.absolute(), *folder.absolute().parents][:3]
    return next((each for each in around if (each / "progress.txt").exists()), folder)


def save_policy(policy: Policy, folder: str | os.PathLike[str]) -> None:
    target = Path(folder).absolute()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{folder}: it already exists, and a policy is never overwritten.")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        draft.mkdir(parents=True)
        for name, content in policy_files(policy).items():
            (draft / name).write_bytes(content)
        draft.rename(target)
        embedder = policy.embedder and policy.embedder.spec
        for part in filter(None, (type(policy.algorithm), policy.algorithm.encoder, embedder)):
            if re.search("^__main__:|<locals>", name := plugins.name_of(part)):
                logger.warning(
                    "The policy names %s, which no other program can import. "
                    "Define it at the top level of a module.",
                    name,
                )
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder or a checkpoint, or one that `Policy.save` wrote."""
    given = Path(run).expanduser()
    folder = given if (given / DESCRIPTION_FILE).exists() else given / "policy"
    if not (folder / DESCRIPTION_FILE).exists():
        cause = "it holds no policy; did its job finish?" if given.exists() else "no such folder."
        raise InputError(f"{given}: {cause}")
    try:
        files = {name: (folder / name).read_bytes() for name in (DESCRIPTION_FILE, WEIGHTS_FILE)}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    return policy_from_files(files, str(folder))
