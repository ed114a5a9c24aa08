"""Judging stored policies on a log, and keeping the outcome with their runs."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from offbeat.core.settings import Settings
from offbeat.datasets.inspection import announce
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.storage.places import absolute_name
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.errors import InputError, listing
from offbeat.evaluation.candidates import Candidate, candidate_for
from offbeat.evaluation.estimates import estimate, judge, score
from offbeat.evaluation.evidence import Evidence
from offbeat.learners.backend import BackendName
from offbeat.policy.storage import DESCRIPTION_FILE, run_holding
from offbeat.policy.written import is_written
from offbeat.policy.written.names import UNIFORM as UNIFORM  # released here
from offbeat.runtime.startup import ray_session
from offbeat.tracking.html.report import write_report
from offbeat.tracking.run_files import EVALUATION_FORMAT, RunFiles
from offbeat.tracking.tracker import MlflowSettings, Tracker
from offbeat.training.hooks.reporting import never_fatal
from offbeat.workflows.holdouts import open_held_out

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


class SelectSettings(Settings):
    gamma: Annotated[float, Field(ge=0, le=1)] = 1.0
    horizon: PositiveInt | None = None
    sample: bool = False
    checkpoints: bool = False  # rank each run's checkpoints too
    fqe_updates: PositiveInt | None = None
    seed: NonNegativeInt = 0


@dataclass(frozen=True)
class Entry:
    """A policy to be judged, and the run that it comes from, if it does."""

    path: str
    run: RunFiles | None

    @classmethod
    def of(cls, path: PathLike) -> "Entry":
        if is_written(path):
            return cls(os.fspath(path), None)
        folder = Path(path).expanduser()
        run = run_holding(folder)
        return cls(os.fspath(path), RunFiles(run) if run and folder.exists() else None)

    def candidate(self, data: OfflineData, sample: bool) -> Candidate:
        sides = (blocks_of(data.members, data.spec, held_out) for held_out in (False, True))
        blocks = (block.load() for side in sides for block in side if block.transitions)
        return candidate_for(self.path, data.spec, sample, blocks)

    def split_of(self, data: OfflineData) -> tuple[float, int] | None:
        """The holdout and seed that it was trained with, if it was trained on this log."""
        if not (self.run and (facts := self.run.facts())):
            return None
        marks = {mark for each in data.manifests for mark in (each.digest, *each.sources)}
        if not any({each.digest, each.source} & marks for each in facts.datasets):
            return None
        settings = self.run.settings()
        return settings["holdout"], settings["split_seed"]


def select(
    runs: PathLike | Sequence[PathLike],
    data: Any,
    *,
    env: str | None = None,
    backend: BackendName = "auto",
    **options: Any,
) -> dict[str, Any]:
    """Rank runs, checkpoints or a sweep's members on the log `data`, and judge the best.

    "uniform" may stand in for a run. `options` are `engine`, and those of `SelectSettings` and
    `DataOptions`. If the runs held episodes of this log out, only those are scored.
    """
    given = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    own = {name: options.pop(name) for name in SelectSettings.model_fields if name in options}
    settings = SelectSettings(**own)
    by_path = {each.path: each for path in given for each in _entries(path, settings)}
    entries = list(by_path.values())
    if not entries:
        raise InputError("Name at least one run.")
    with ray_session():
        trained = {entry.path: entry.run for entry in entries if entry.run}
        log, warnings = open_held_out(data, trained, env, options)
        announce(log)
        candidates = [entry.candidate(log, settings.sample) for entry in entries]
        evidence = replace(Evidence.of(log, settings.gamma, settings.horizon), backend=backend)
        scores: list[float | None] = [None]
        if len(entries) > 1:
            picking, evidence = evidence.halves()
            scores = []
            for entry, candidate in zip(entries, candidates, strict=True):
                fit = score(picking, candidate, settings.fqe_updates, settings.seed)
                scores.append(fit.low if fit else None)  # FQE flatters what it knows least about
                shown = f"{fit.value:.4g}, less {fit.half_width:.2g}" if fit else "diverged"
                logger.info("Scored %d of %d: %s %s", len(scores), len(entries), entry.path, shown)
        order = sorted(range(len(entries)), key=lambda n: (scores[n] is None, -(scores[n] or 0)))
        found = estimate(evidence, candidates[order[0]], settings.fqe_updates, settings.seed)
    found.warnings[:0] = warnings
    verdict, reasons = judge(found)
    if len(entries) > 1:
        reasons.append(
            f"It was picked from {len(entries)} on half of the episodes, and judged on the rest."
        )
    outcome = {
        "ranking": [entries[n].path for n in order],
        "scores": [scores[n] for n in order],
        "policy": entries[order[0]].path,
        "verdict": verdict,
        "reasons": reasons + warnings,
        "sample": settings.sample,
        **found.to_dict(),
    }
    for warning in found.warnings:
        logger.warning("%s", warning)
    stored = [path for path in given if not is_written(path)]
    sweeps = [files for path in stored if (files := RunFiles(Path(path).expanduser())).is_sweep]
    _keep(outcome, list(filter(None, [entries[order[0]].run, *sweeps])))
    return outcome


def _entries(path: PathLike, settings: SelectSettings) -> list[Entry]:
    if is_written(path):
        return [Entry.of(path)]
    files = RunFiles(Path(path).expanduser())
    runs = [os.fspath(path)]
    if files.is_sweep:
        runs = [str(each.path) for each in files.members() if each.policy.is_dir()]
        if left_out := [each.path.name for each in files.members() if not each.policy.is_dir()]:
            logger.warning("Left out, since they did not finish: %s.", listing(left_out))
        if not runs:
            raise InputError(f"{path}: none of this sweep's members has finished.")
    entries = []
    for run in map(Entry.of, runs):
        own = RunFiles(Path(run.path).expanduser())
        saved = sorted(own.checkpoints.glob(f"update-*/{DESCRIPTION_FILE}")) * settings.checkpoints
        if own.policy.is_dir() or not saved:
            entries.append(run)
            saved = saved[:-1]  # the last is the run's own policy
        entries += [Entry.of(file.parent) for file in saved]
    return entries


def _keep(outcome: dict[str, Any], folders: list[RunFiles]) -> None:
    header = EVALUATION_FORMAT.header()
    absolute = {"ranking": [p if is_written(p) else absolute_name(p) for p in outcome["ranking"]]}
    absolute["policy"] = absolute["ranking"][0]  # type: ignore[assignment]
    with ExitStack() as helpers:
        for files in folders:
            with never_fatal(f"The verdict cannot be kept in {files.path}"):
                files.write_json(files.evaluation_file, header | outcome | absolute)
                write_report(files)
                if (link := files.link()).tracking_uri and not files.is_running:
                    tracker = Tracker(files, MlflowSettings(tracking_uri=link.tracking_uri))
                    helpers.enter_context(tracker.started())
                    tracker.flush()
