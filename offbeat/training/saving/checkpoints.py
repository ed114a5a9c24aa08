"""Checkpoints on disk or in an object store, and when to save one. See docs/checkpoints.md."""

import hashlib
import logging
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy

from offbeat.core.documents import DocumentFormat
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, TrainingError
from offbeat.learners.group import LearnerGroup
from offbeat.learners.state import Counters, LearnerState
from offbeat.policy.policy import Policy, policy_files, policy_from_files
from offbeat.training.config.job import Job
from offbeat.training.progress import Best, Progress, Recoverable, improves, reading

logger = logging.getLogger(__name__)

STATE_FILE, TENSORS_FILE, CHECKSUMS_FILE = "state.json", "tensors.safetensors", "SHA256SUMS"
_FREE_SECONDS = 3  # that checkpoints may take before their share of the time counts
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
            _write(self.path(updates), _files(checkpoint))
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


def _files(checkpoint: Checkpoint) -> dict[str, bytes]:
    files = {
        TENSORS_FILE: safetensors.numpy.save(checkpoint.learner.tensors),
        STATE_FILE: _FORMAT.dumps(checkpoint.state),
        **policy_files(checkpoint.policy),
    }
    # Last, so that in an object store a checkpoint counts only once all of it is there.
    sums = (f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    return files | {CHECKSUMS_FILE: "".join(sums).encode()}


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


class Checkpointer:
    def __init__(
        self, job: Job, folder: CheckpointFolder, data_digest: str, callbacks: Sequence[Recoverable]
    ) -> None:
        self.folder, self._job, self._data_digest = folder, job, data_digest
        self._saved_at = self._began = time.monotonic()
        self._spent = 0.0  # seconds, on taking and writing checkpoints
        seen: Counter[str] = Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            self._callbacks[f"{name}#{seen[name]}"] = callback
            seen[name] += 1

    def take(self, group: LearnerGroup, progress: Progress) -> Checkpoint:
        started, learner = time.monotonic(), group.get_state()
        states = {name: callback.get_state() for name, callback in self._callbacks.items()}
        states = {name: state for name, state in states.items() if state is not None}
        copies = deepcopy(progress), learner.counters, deepcopy(states)
        state, policy = JobState(self._job.to_dict(), self._data_digest, *copies), group.policy()
        self._spent += time.monotonic() - started
        return Checkpoint(state, learner, policy)

    def save(self, checkpoint: Checkpoint) -> None:
        started = time.monotonic()
        best = checkpoint.state.progress.best
        self.folder.save(checkpoint, self._job.checkpoint.keep, also=[best.updates] if best else [])
        self._saved_at = time.monotonic()
        self._spent += self._saved_at - started

    def restore_callbacks(self, checkpoint: Checkpoint) -> None:
        for name, state in checkpoint.state.callbacks.items():
            if name in self._callbacks:
                self._callbacks[name].set_state(deepcopy(state))

    def note(
        self, progress: Progress, result: Mapping[str, float], phases: Sequence[str] = ()
    ) -> bool:
        """Whether a finished iteration is to be saved: because it is due, or the best so far."""
        settings = self._job.checkpoint
        metric = settings.best or ("evaluation/return_mean" if self._job.env else None)
        value = reading(result, metric, "checkpoint.best", phases) if metric else None
        if metric and value is not None and improves(metric, settings.mode, value, progress.best):
            progress.best = Best(value, progress.iteration, progress.updates)
            return True
        now = time.monotonic()
        is_early = now - self._saved_at < settings.min_seconds
        is_affordable = self._spent <= _FREE_SECONDS + settings.most_share * (now - self._began)
        return progress.iteration % settings.every == 0 and is_affordable and not is_early
