"""Checkpoints on disk or in an object store. docs/checkpoints.md gives the format."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from offbeat.core.documents import DocumentFormat
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, TrainingError
from offbeat.learners.state import Counters, LearnerState
from offbeat.policy.policy import Policy, policy_files, policy_from_files
from offbeat.training.progress import Progress

logger = logging.getLogger(__name__)

STATE_FILE, TENSORS_FILE, CHECKSUMS_FILE = "state.json", "tensors.safetensors", "SHA256SUMS"
_NAME = re.compile(r"update-(\d+)")


@dataclass(frozen=True)
class JobState:
    job: dict[str, Any]
    data_digest: str
    progress: Progress
    counters: Counters
    callbacks: dict[str, Any]


_FORMAT = DocumentFormat("offbeat checkpoint", 1, JobState)


@dataclass(frozen=True)
class Checkpoint:
    state: JobState
    learner: LearnerState
    policy: Policy


class _Damaged(InputError):
    """Files are missing or changed. Other trouble may pass, and is no reason to go back."""


class CheckpointFolder:
    def __init__(self, place: Place) -> None:
        self.place = place

    def path(self, updates: int) -> Place:
        return self.place / f"update-{updates:09d}"

    def updates(self) -> list[int]:
        """The update count of each checkpoint, newest first."""
        names = (_NAME.fullmatch(info.base_name) for info in self.place.children())
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def newest(self) -> Checkpoint | None:
        """The newest that is whole."""
        for updates in self.updates():
            try:
                return read_checkpoint(self.path(updates))
            except _Damaged as error:
                logger.warning("Skipping a damaged checkpoint. %s", error)
        return None

    def save(self, checkpoint: Checkpoint, keep: int, also: Collection[int]) -> None:
        """Write it, and only then remove all but the `keep` newest and those at `also`."""
        updates = checkpoint.state.progress.updates
        try:
            _write(self.path(updates), dict(_files(checkpoint)))
            for older in [each for each in self.updates() if each <= updates][keep:]:
                if older not in also:
                    _remove(self.path(older))
        except OSError as error:
            raise TrainingError(
                f"Cannot write a checkpoint in {self.place.name}: {error.strerror or error}. "
                "The earlier ones are whole, and --resume carries on from them."
            ) from error


def read_checkpoint(place: Place) -> Checkpoint:
    try:
        listed = [line.split() for line in (place / CHECKSUMS_FILE).read().decode().splitlines()]
        sums = {Path(name).name: digest for digest, name in listed}
        files = {name: (place / name).read() for name in sums}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != sums[name]:
                raise ValueError(f"{name} does not match its checksum")
        state = _FORMAT.loads(files[STATE_FILE], (place / STATE_FILE).name)
        tensors = safetensors.numpy.load(files[TENSORS_FILE])
        policy = policy_from_files(files, place.name)
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise _Damaged(f"{place.name}: the checkpoint is damaged: {error}") from None
    except OSError as error:
        raise TrainingError(f"{place.name}: the checkpoint cannot be read: {error}") from error
    return Checkpoint(state, LearnerState(tensors, state.counters), policy)


def _files(checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    files = {
        TENSORS_FILE: safetensors.numpy.save(checkpoint.learner.tensors),
        STATE_FILE: _FORMAT.dumps(checkpoint.state),
        **policy_files(checkpoint.policy),
    }
    yield from files.items()
    # Last, so that in an object store a checkpoint counts only once all of it is there.
    sums = (f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    yield CHECKSUMS_FILE, "".join(sums).encode()


def _write(target: Place, files: dict[str, bytes]) -> None:
    if not target.is_local:
        for name, content in files.items():
            (target / name).write(content)
        return
    draft = target.sibling(".partial")
    draft.remove_folder()  # left by a job that was killed
    try:
        draft.make_folder()
        for name, content in files.items():
            with Path((draft / name).path).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        _remove(target)  # a damaged one, or one from before this update's iteration ended
        Path(draft.path).rename(target.path)
    finally:
        with suppress(OSError):
            draft.remove_folder()
    if sys.platform == "win32":  # which cannot open a folder
        return
    # The rename has to be on the disk before an older checkpoint goes.
    folder = os.open(Path(target.path).parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _remove(place: Place) -> None:
    """Renamed first, so that a kill never leaves half a checkpoint under a real name."""
    if place.is_local and place.exists():
        gone = place.sibling(".removed")
        gone.remove_folder()
        Path(place.path).rename(gone.path)
        place = gone
    place.remove_folder()
