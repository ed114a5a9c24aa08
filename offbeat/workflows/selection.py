"""Judging stored policies on a log, and keeping the outcome with their runs."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch

from offbeat.core.uris import is_registered
from offbeat.datasets.inspection import announce
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.storage.places import absolute_name
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.errors import InputError, listing, printable
from offbeat.evaluation.candidates import Candidate, candidate_for
from offbeat.evaluation.checks.base import Check
from offbeat.evaluation.checks.ends import size
from offbeat.evaluation.evidence import Evidence
from offbeat.evaluation.importance import LEVEL
from offbeat.evaluation.judging.comparison import Question
from offbeat.evaluation.ranking import score
from offbeat.learners.backend import BackendName
from offbeat.learners.cores import limit_threads
from offbeat.policy.policy import Policy, load_policy
from offbeat.policy.storage import DESCRIPTION_FILE, run_holding
from offbeat.policy.written import is_written, policy_name
from offbeat.policy.written.names import UNIFORM as UNIFORM  # released here
from offbeat.runtime.startup import ray_session
from offbeat.tracking.html.report import write_report, write_verdict
from offbeat.tracking.registry import ModelName, Registry, name_of
from offbeat.tracking.run_files import EVALUATION_FORMAT, RunFiles
from offbeat.tracking.tracker import MlflowSettings, Tracker
from offbeat.training.hooks.reporting import never_fatal
from offbeat.workflows.holdouts import COPIED, FLATTERED, open_held_out, reward_of
from offbeat.workflows.questions import Questions, SelectSettings

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Entry:
    """A policy to be judged, and the run that it comes from, if it does."""

    path: str
    run: RunFiles | None
    download: Path | None = None  # of a registered model

    @classmethod
    def of(cls, path: PathLike) -> "Entry":
        if is_written(path):
            return cls(os.fspath(path), None)
        if is_registered(path):
            registry = Registry()
            return cls.registered(registry, registry.version(ModelName.parse(os.fspath(path))))
        folder = Path(path).expanduser()
        run = run_holding(folder)
        return cls(os.fspath(path), RunFiles(run) if run and folder.exists() else None)

    @classmethod
    def registered(cls, registry: Registry, version: Any) -> "Entry":
        folder = registry.folder(version)
        return cls(name_of(version), RunFiles(folder), folder)

    def policy(self) -> Policy:
        return load_policy(self.download or self.path)

    def candidate(self, data: OfflineData, sample: bool, **how: Any) -> Candidate:
        sides = (blocks_of(data.members, data.spec, held_out) for held_out in (False, True))
        blocks = (block.load() for side in sides for block in side if block.transitions)
        return candidate_for(self.path, data.spec, sample, blocks, folder=self.download, **how)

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
    runs: PathLike | Callable[..., Any] | Sequence[PathLike | Callable[..., Any]],
    data: Any,
    *,
    env: str | None = None,
    backend: BackendName = "auto",
    device: str = "cpu",
    report: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Rank policies or a sweep's members on the log `data`, and judge the best.

    A policy is a run, a checkpoint, a function, or text such as "always:1". `options` are `engine`,
    and those of `SelectSettings` and `DataOptions`. If the runs held episodes of this log out, only
    those are scored. `report` is an HTML file to write. The models that judge train on `device`.
    """
    is_one = isinstance(runs, str | os.PathLike) or callable(runs)
    given = list(map(policy_name, [runs] if is_one else runs))  # type: ignore[arg-type]
    own = {name: options.pop(name) for name in SelectSettings.model_fields if name in options}
    settings = SelectSettings(**own)
    entries, rivals = _contestants(given, settings)
    if rivals:  # an alias may move, so the outcome names the version
        settings = settings.model_copy(update={"against": rivals[0].path})
    page = writable_page(Path(report).expanduser()) if report else None
    how: dict[str, Any] = {"env": env, "backend": backend, "device": device}
    outcome = judged(entries, rivals, data, settings, options, **how)
    best = next(each for each in entries if each.path == outcome["policy"])
    stored = [path for path in given if not is_written(path)]
    sweeps = [files for path in stored if (files := RunFiles(Path(path).expanduser())).is_sweep]
    if outcome["is_main"]:
        _keep(outcome, list(filter(None, [None if best.download else best.run, *sweeps])))
    if page:
        write_verdict(outcome, page)
    return outcome


class Contest(Protocol):
    """A verdict on which a policy is to replace its rival. Both explore, if one does."""

    level: float  # of the gain's interval

    def admit(self, log: OfflineData, warnings: list[str]) -> None:
        """Called with the rows that are to be judged, before anything is fitted."""


def judged(
    entries: list[Entry],
    rivals: list[Entry],
    data: Any,
    settings: SelectSettings,
    options: dict[str, Any],
    contest: Contest | None = None,
    *,
    env: Any = None,
    backend: Any = "auto",
    device: Any = "cpu",
) -> dict[str, Any]:
    """The outcome that `select` gives, which this keeps nowhere."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f"--device {device} cannot be had: torch finds no CUDA GPU.")
    limit_threads()
    options["keep"] = (*settings.columns, *DataOptions(keep=options.get("keep", ())).keep)
    with ray_session():
        trained = {entry.path: entry.run for entry in entries + rivals if entry.run}
        log, warnings = open_held_out(data, trained, env, options, is_wary=bool(contest))
        if contest:
            contest.admit(log, warnings)
        announce(log)
        questions = Questions(settings, log)
        how = {"takes_logs_items": bool(options.get("action_features"))}
        explore = settings.explore * bool(contest)
        candidates = {
            each.path: each.candidate(log, settings.sample, explore=explore, **how)
            for each in rivals
        }
        for each in entries:
            candidates[each.path] = each.candidate(
                log, settings.sample, explore=settings.explore, **how
            )
        evidence = Evidence.of(log, settings.gamma, settings.horizon, questions.no_units)
        told = [name for each in candidates.values() for name in each.previous_columns]
        evidence = replace(evidence, backend=backend, device=device).keeping(told)
        scores: dict[str, float | None] = {entries[0].path: None}
        if len(entries) > 1:
            picking, evidence = evidence.halves()
            if (enough := size(evidence)).status == "failed":
                logger.warning(
                    "%s The policies are ranked, but none can be confirmed.", enough.message
                )
            scores = _ranked(
                picking, {each.path: candidates[each.path] for each in entries}, settings
            )
        best = next(each for each in entries if each.path == next(iter(scores)))
        other_reward = _other_reward(best, log, options.get("derive") or {})
        is_flattered = any(FLATTERED in each or COPIED in each for each in warnings)
        asked = Question(
            is_trained_here=is_flattered or bool(log.held_out_transitions and trained),
            is_flattered=is_flattered and best.run is not None,
            level=contest.level if contest else LEVEL,
        )
        policies = [candidates[each.path] for each in (best, *rivals)]
        answers = questions.answers(evidence, policies, asked, list(filter(None, [other_reward])))
    picked = f"It was picked from {len(entries)} on half of the episodes, and judged on the rest."
    for key in ("reasons", "notes"):
        answers[key] += [picked] * (len(entries) > 1) + warnings
    answers["warnings"][:0] = warnings
    ranking = {"ranking": list(scores), "scores": list(scores.values()), "policy": best.path}
    outcome = {**ranking, **answers, "is_main": not other_reward}
    for warning in outcome["warnings"]:
        logger.warning("%s", warning)
    return outcome


def _contestants(given: list[str], settings: SelectSettings) -> tuple[list[Entry], list[Entry]]:
    """The policies to choose from, and the one that they are up against, if there is one."""
    entries = list(
        {each.path: each for path in given for each in _entries(path, settings)}.values()
    )
    if not entries:
        raise InputError("Name at least one run.")
    if not (rival := settings.against):
        return entries, []
    if not is_written(rival) and RunFiles(Path(rival).expanduser()).is_sweep:
        raise InputError(f"--against {rival}: this is a sweep. Name one of its members.")
    other = Entry.of(rival)
    others = [each for each in entries if absolute_policy(each.path) != absolute_policy(other.path)]
    return others or entries, [other]


def _ranked(
    evidence: Evidence, candidates: dict[str, Candidate], settings: SelectSettings
) -> dict[str, float | None]:
    scores: dict[str, float | None] = {}
    for name, candidate in candidates.items():
        fit = score(evidence, candidate, settings.fqe_updates, settings.seed)
        scores[name] = fit.low if fit else None  # FQE flatters what it knows least about
        shown = f"{fit.value:.4g}, less {fit.half_width:.2g}" if fit else "diverged"
        logger.info("Scored %d of %d: %s %s", len(scores), len(candidates), name, shown)
    return dict(sorted(scores.items(), key=lambda each: (each[1] is None, -(each[1] or 0))))


def _other_reward(entry: Entry, log: OfflineData, derived: Mapping[str, str]) -> Check | None:
    """Set if the log has the reward that the run trained for, but another is being measured."""
    if not (entry.run and (own := reward_of(entry.run))):
        return None
    [manifest, *_], then = log.manifests, entry.run.settings()["data"].get("derive", {})
    [measured], bare = manifest.columns["reward"], own.removeprefix("-")
    is_redefined = bare in then and derived.get(bare, then[bare]) != then[bare]
    is_at_hand = bare in (*manifest.ignored_columns, *manifest.options.derive, measured.lstrip("-"))
    if not (is_redefined or (measured != own and is_at_hand)):
        return None
    message = (
        f"This measures {printable(measured)}, and not the reward that the policy was trained for, "
        "so the run's own verdict is left as it is."
    )
    if measured.startswith("-"):
        return Check("reward", "warning", message)
    advice = (
        f"If more {printable(measured)} is better, pass --assume reward. If less is, pass --column "
        f"reward=-{printable(measured)}. To see it beside the run's reward, use --outcome."
    )
    return Check(
        "reward", "failed", f"{message} The log cannot say whether more is better.", advice
    )


def writable_page(file: Path) -> Path:
    if file.suffix.lower() not in (".html", ".htm") or file.is_dir() or not file.parent.is_dir():
        raise InputError(f"--report {file}: name an .html file, in a folder that exists.")
    return file


def absolute_policy(policy: str) -> str:
    return policy if is_written(policy) or is_registered(policy) else absolute_name(policy)


def _entries(path: PathLike, settings: SelectSettings) -> list[Entry]:
    if is_written(path) or is_registered(path):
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
    absolute: dict[str, Any] = {"ranking": list(map(absolute_policy, outcome["ranking"]))}
    absolute["policy"] = absolute["ranking"][0]
    if rival := outcome["against"]:
        absolute["against"] = rival | {"policy": absolute_policy(rival["policy"])}
    with ExitStack() as helpers:
        for files in folders:
            with never_fatal(f"The verdict cannot be kept in {files.path}"):
                files.write_json(files.evaluation_file, header | outcome | absolute)
                write_report(files)
                if (link := files.link()).tracking_uri and not files.is_running:
                    tracker = Tracker(files, MlflowSettings(tracking_uri=link.tracking_uri))
                    helpers.enter_context(tracker.started())
                    tracker.flush()
