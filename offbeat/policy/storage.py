"""A policy on disk: JSON and safetensors, so that loading one runs no code from it."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from offbeat.algos.registry import from_settings, to_settings
from offbeat.documents import DocumentFormat
from offbeat.errors import InputError
from offbeat.policy.policy import Policy
from offbeat.scalers import Scalers
from offbeat.spec import DataSpec

DESCRIPTION_FILE, WEIGHTS_FILE = "policy.json", "weights.safetensors"


@dataclass(frozen=True)
class _Description:
    algorithm: dict[str, Any]
    spec: DataSpec
    scalers: Scalers
    weights_file_sha256: str


_FORMAT = DocumentFormat("offbeat policy", 1, _Description)


def save_policy(policy: Policy, folder: str | os.PathLike[str]) -> None:
    target = Path(folder)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise InputError(f"{target}: it already exists, and a policy is never overwritten.")
    state = nn.ModuleDict(policy.networks).state_dict()
    weights = safetensors.torch.save({name: tensor.clone() for name, tensor in state.items()})
    description = _Description(
        to_settings(policy.algorithm),
        policy.spec,
        policy.scalers,
        hashlib.sha256(weights).hexdigest(),
    )
    draft = target.absolute().with_name(f".{target.absolute().name}.partial-{os.getpid()}")
    try:
        draft.mkdir(parents=True)
        (draft / WEIGHTS_FILE).write_bytes(weights)
        (draft / DESCRIPTION_FILE).write_bytes(_FORMAT.dumps(description))
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def load_policy(run: str | os.PathLike[str]) -> Policy:
    """The policy of a run folder, or of a folder that `Policy.save` wrote."""
    given = Path(run).expanduser()
    folder = given if (given / DESCRIPTION_FILE).exists() else given / "policy"
    if not (folder / DESCRIPTION_FILE).exists():
        cause = "it holds no policy; did its job finish?" if given.exists() else "no such folder."
        raise InputError(f"{given}: {cause}")
    try:
        text, weights = (
            (folder / DESCRIPTION_FILE).read_bytes(),
            (folder / WEIGHTS_FILE).read_bytes(),
        )
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}.") from None
    description = _FORMAT.loads(text, str(folder / DESCRIPTION_FILE))
    if hashlib.sha256(weights).hexdigest() != description.weights_file_sha256:
        raise InputError(f"{folder / WEIGHTS_FILE}: the file is damaged, or is another policy's.")
    try:
        algorithm = from_settings(description.algorithm)
        with torch.random.fork_rng(devices=[]):
            built = algorithm.networks(description.spec)
        networks = {name: built[name] for name in algorithm.acts_with}
        nn.ModuleDict(networks).load_state_dict(safetensors.torch.load(weights))
    except (InputError, RuntimeError) as error:
        raise InputError(f"{folder / DESCRIPTION_FILE}: {error}") from None
    return Policy(algorithm, description.spec, networks, description.scalers)
