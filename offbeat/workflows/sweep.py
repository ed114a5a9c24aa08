"""A sweep from its settings to its members' runs, with the stages chained to it."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from offbeat.core.environments import EnvFacts
from offbeat.datasets.inspection import announce
from offbeat.datasets.logs import open_log
from offbeat.datasets.offline_data import OfflineData
from offbeat.datasets.options import DataOptions
from offbeat.datasets.storage.places import Place
from offbeat.errors import InputError, SettingError, TrainingError
from offbeat.policy.export import check_exportable, export_policy
from offbeat.policy.policy import load_policy
from offbeat.runtime.engines import Placement
from offbeat.tracking.html.report import write_report
from offbeat.tracking.run_files import SWEEP_FORMAT, RunFiles
from offbeat.tracking.tracker import Tracker
from offbeat.training.config.job import Job
from offbeat.training.config.job_files import dump_yaml, read_yaml, with_overrides
from offbeat.training.config.remembered import has_first_rules
from offbeat.training.config.secrets import without_secrets
from offbeat.training.fitted import check_log
from offbeat.training.hooks import reporting
from offbeat.training.inputs import (
    announce_engine,
    judging_device,
    logs_of,
    make_prelearner,
    open_data,
    session_of,
)
from offbeat.training.saving.checkpoints import CheckpointFolder
from offbeat.training.saving.origin import Origin, with_origin_pinned
from offbeat.training.saving.resuming import Trained, refuse_changed_data
from offbeat.training.saving.run_folder import RunFolder
from offbeat.training.signals import SignalGuard
from offbeat.training.suiting import suited_job
from offbeat.training.surveying import traits_of
from offbeat.workflows.grouping import by_setting
from offbeat.workflows.plan import LOOSE_KEYS, Member, Plan, Stages
from offbeat.workflows.scheduling import plan_slots, run_here, run_on_ray
from offbeat.workflows.selection import SelectSettings, select

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10
# What members are compared by. The sweep's file must not claim values that they never trained with.
_FIXED_ONCE_FINISHED = ("algo.", "seed", "data_seed", "batch_size", "precision")


class SweepFolder(RunFolder):
    @property
    def settings_file(self) -> Path:
        return self.sweep_file


class Sweep:
    """Takes a job's settings, and also `sweep` and maybe `prepare`, `select` and `export`."""

    def __init__(self, **settings: Any) -> None:
        self._adopt(Plan.of(settings), settings)

    def _adopt(self, plan: Plan, settings: dict[str, Any]) -> None:
        self.plan = plan
        self._resume, self._ui = bool(settings.get("resume")), settings.get("ui")
        self._given = settings
        assert self._first.out is not None
        self.folder = SweepFolder(self._first.out.parent)
        self.folder.refuse_if_used(self._resume)
        if self._resume and (as_then := self._as_when_stored()):
            self._given = with_overrides(settings, as_then)
            self.plan = Plan.of(self._given)
        self._signals, self._shown_at = SignalGuard(), time.monotonic()
        if export := self.plan.stages.export:
            check_exportable(export.format)

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> Self:
        return cls(**with_overrides(read_yaml(Path(path)), overrides or {}))

    def run(self) -> dict[str, Any]:
        """Returns what sweep.json holds, with the selection if there is one."""
        job, folder = self._first, self.folder
        tracker = Tracker(folder, job.mlflow)
        with self._signals.installed(), ExitStack() as resources:
            resources.enter_context(tracker.started())
            resources.enter_context(session_of(job))
            with folder.held(self._resume):
                self._begin()
                tracker.begin()
                reporting.open_ui(self._ui, folder, tracker, resources)
                try:
                    self._train()
                    if not any(each["status"] == "finished" for each in self._statuses()):
                        raise TrainingError(f"Every member failed. {self._statuses()[0]['error']}")
                except BaseException as error:
                    is_failure = isinstance(error, Exception)
                    self._record("failed" if is_failure else "stopped")
                    tracker.flush(None if is_failure else reporting.STOPPED_FLUSH_SECONDS / 3)
                    raise
                self._record("finished")
                tracker.flush()
                result = self._record("finished")
            return result | self._select_and_export()

    def _as_when_stored(self) -> dict[str, Any]:
        """Members that have yet to start are read and trained as those of their day were."""
        if not self.folder.is_sweep:
            return {}
        earlier: dict[str, Any] = {} if "suited" in self.folder.settings() else {"suited": {}}
        return earlier | ({"data.rules": 1} if has_first_rules(self.folder.sweep_file) else {})

    def _open_data(self, job: Job) -> OfflineData:
        return open_data(job)

    def _announce(self, data: OfflineData) -> None:
        announce(data)
        announce_engine(self._uses_ray)

    @property
    def _first(self) -> Job:
        return self.plan.members[0].job

    @property
    def _is_side_by_side(self) -> bool:
        """Whether the cohorts are spread over Ray, as far as it has room."""
        has_actors = any(member.job.learners for member in self.plan.members)
        return len(self.plan.cohorts()) > 1 and not has_actors and self._first.engine != "local"

    def _begin(self) -> None:
        """Everything that can be refused is, before the first member starts."""
        self._pin_origins()
        stored, folder = self._settings(), self.folder
        if folder.is_sweep and without_secrets(folder.settings().get("sweep")) != stored["sweep"]:
            raise InputError(f"Cannot resume {folder.path}: the settings under sweep have changed.")
        if folder.is_sweep:  # members that have yet to start get the others' order of rows
            self._set_for_all(increments=tuple(map(tuple, folder.settings().get("increments", ()))))
        if store := self.plan.stages.prepare:
            self._prepare(store)
        data = self._open_data(self._first)
        self._suit_members(data)
        self._set_for_all(increments=data.increments)
        stored["increments"] = list(map(list, data.increments))
        if folder.is_sweep:
            self._check_members()
        self._uses_ray = self._is_side_by_side
        for job in (cohort[0].job for cohort in self.plan.cohorts()):
            check_log(job, data)
            size = data.accounting.transitions * data.row_bytes(make_prelearner(job, data, None))
            self._uses_ray |= Placement(job.data_engine, job.memory_budget).streams_on_ray(size)
        self._announce(data)
        folder.begin(dump_yaml(stored))
        folder.write_facts(reporting.gather_facts(data))
        self._record("running")

    def _pin_origins(self) -> None:
        origins: dict[str | None, str | None] = {}  # so that an alias means one version to them all
        for at, member in enumerate(self.plan.members):
            if (given := member.job.init_from) not in origins:
                origins[given] = with_origin_pinned(member.job).init_from
            job = member.job.model_copy(update={"init_from": origins[given]})
            self.plan.members[at] = replace(member, job=job)

    def _suit_members(self, data: OfflineData) -> None:
        """Before they are put in cohorts, which share the discount and the rewards' scale."""
        traits = cache(partial(traits_of, data))
        origin = cache(lambda path: Origin(path, self._first.mlflow.tracking_uri).policy)
        for at, member in enumerate(self.plan.members):
            job, before = member.job, self._trained(member) if self.folder.is_sweep else None
            start = origin(job.init_from) if job.init_from and not before else None
            job = suited_job(job, traits, data.spec, before.settings if before else None, start)
            self.plan.members[at] = replace(member, job=job)

    def _check_members(self) -> None:
        """Each member, finished or not, has to be able to resume as a single run would."""
        was, now = self.folder.settings().get("init_from"), self._first.to_dict()["init_from"]
        if was != now and self.folder.members():
            raise InputError(f"Cannot resume {self.folder.path}: init_from was {was}, not {now}.")
        names = {member.name for member in self.plan.members}
        if gone := [each.path for each in self.folder.members() if each.path.name not in names]:
            raise InputError(f"Cannot resume {gone[0]}: these settings make no such member.")
        for cohort in self.plan.cohorts():
            data = self._open_data(cohort[0].job)
            for member in cohort:
                if not (before := self._trained(member)):
                    continue
                refuse_changed_data(member.job, before.data_digest, data.digest)
                earlier = before.policy if before.settings["init_from"] else None
                scalers = make_prelearner(member.job, data, earlier).scalers
                changes = before.accepted_changes(member.job, data.digest, scalers)
                unused = [changes[key] for key in changes if key.startswith(_FIXED_ONCE_FINISHED)]
                if unused and self._is_done(member):
                    raise InputError(
                        f"Cannot resume {member.job.out}: it has finished, but {unused[0]}. "
                        "Raise updates to train on with that, or start a new sweep."
                    )

    def _trained(self, member: Member) -> Trained | None:
        files = RunFiles(self.folder.path / member.name)
        if self._is_done(member):  # its checkpoints may have been cleared away
            return Trained(files.settings(), files.result()["data_digest"], load_policy(files.path))
        place = Place.parse(member.job.checkpoint.folder or files.checkpoints)
        last = CheckpointFolder(place).newest()
        return Trained(last.state.job, last.state.data_digest, last.policy) if last else None

    def _settings(self) -> dict[str, Any]:
        """As given, so that --resume builds the same members, but with paths that hold anywhere."""
        first = self._first.to_dict()
        own = {"data": first["data"], "out": str(self.folder.path), "resume": False}
        own |= {key: first[key] for key in ("holdout", "split_seed", "init_from")}
        staged = (*Stages.model_fields, *LOOSE_KEYS)
        given = {key: value for key, value in self._given.items() if key not in staged}
        stages = self.plan.stages.model_dump(mode="json", exclude_none=True)
        return {"suited": None} | without_secrets(given | stages) | own

    def _prepare(self, store: str) -> None:
        job = self._first
        if job.data.mix:
            raise SettingError(("prepare",), "it takes one log, and no mixture.")
        options = DataOptions(**job.data.options)
        env = EnvFacts.read(job.env) if job.env else None
        placement = Placement(job.data_engine, job.memory_budget)
        open_log(job.data.source, options, env, Place.parse(store), placement)
        self._set_for_all(data=job.data.model_copy(update={"source": (store,)}))

    def _set_for_all(self, **settings: Any) -> None:
        self.plan.members[:] = [
            replace(each, job=each.job.model_copy(update=settings)) for each in self.plan.members
        ]

    def _train(self) -> None:
        cohorts = self.plan.cohorts()
        slots, threads = 1, None
        if self._is_side_by_side:
            slots, threads = plan_slots(self._first, len(cohorts))
        members = len(self.plan.members)
        logger.info("Training %d members in %d groups, %d at a time.", members, len(cohorts), slots)
        own = {"cpus_per_learner": threads} if slots > 1 else {}
        left = [
            jobs
            for cohort in cohorts
            if (jobs := [m.job.model_copy(update=own) for m in cohort if not self._is_done(m)])
        ]
        if slots > 1 and left:
            run_on_ray(left, min(slots, len(left)), self._show_progress)
        else:
            run_here(left, self._signals, self._show_progress)
        for each in self._statuses():
            if each["status"] == "failed":
                logger.warning("%s failed: %s", each["name"], each["error"])

    def _is_done(self, member: Member) -> bool:
        files = RunFiles(self.folder.path / member.name)
        if files.result().get("status") != "finished":
            return False
        before, now = files.settings(), member.job.to_dict()
        return all(before[key] == now[key] for key in ("updates", "stop"))

    def _show_progress(self) -> None:
        if time.monotonic() - self._shown_at < _PROGRESS_SECONDS:
            return
        self._shown_at, updates, ended = time.monotonic(), 0, 0
        for files in (RunFiles(self.folder.path / member.name) for member in self.plan.members):
            updates += int((files.progress() or [{"updates": 0}])[-1]["updates"])
            ended += bool(files.result())
        if not updates:
            return
        planned = [member.job.updates or 0 for member in self.plan.members]
        done = f"{updates:,} of {sum(planned):,}" if all(planned) else f"{updates:,}"
        logger.info("%s updates in all; %d of %d members ended.", done, ended, len(planned))

    def _statuses(self) -> list[dict[str, Any]]:
        found = []
        for member in self.plan.members:
            result = RunFiles(self.folder.path / member.name).result()
            facts = {key: result.get(key) for key in ("updates", "return_mean", "error")}
            own = {"name": member.name, "run": str(member.job.out)}
            settings, status = without_secrets(member.varied), result.get("status", "unfinished")
            found.append({**own, "settings": settings, "status": status, **facts})
        return found

    def _record(self, status: str) -> dict[str, Any]:
        folder = self.folder
        result = {
            **SWEEP_FORMAT.header(),
            "status": status,
            "out": str(folder.path),
            "mlflow_run_id": folder.link().run_id,
            "members": (members := self._statuses()),
        }
        if groups := by_setting(members, folder.evaluation()):
            result["groups"] = groups
        with reporting.never_fatal("The sweep's record cannot be written"):
            folder.write_json(folder.members_file, result)
            write_report(folder)
        return result

    def _select_and_export(self) -> dict[str, Any]:
        stages, job = self.plan.stages, self._first
        if not stages.select:
            return {}
        options = {name: getattr(stages.select, name) for name in SelectSettings.model_fields}
        options |= job.data.options | {"engine": job.engine if self._uses_ray else "local"}
        options["device"] = judging_device(job)
        outcome = select(
            self.folder.path, logs_of(job), env=job.env, backend=job.backend, **options
        )
        recorded = self._record("finished")  # with the members' scores
        is_refused = stages.select.require_better and not outcome["accepted"]
        exported = None
        if stages.export and not is_refused:
            own = self.folder.path / f"policy.{stages.export.format}"
            own.unlink(missing_ok=True)  # from before a resume
            exported = stages.export.out or own
            export_policy(load_policy(outcome["policy"]), stages.export.format, exported)
        return recorded | {
            "selection": outcome,
            "refused": is_refused,
            "exported": exported and str(exported),
        }
