"""Moving a registered model's alias to a challenger, on evidence if that is asked for.

The alias moves in one request, after everything else has been written. So a promotion that is
killed has either happened or not, and can be run again.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from filelock import FileLock

from offbeat.core.uris import is_registered
from offbeat.errors import InputError, OffbeatError, TrainingError, listing, printable
from offbeat.policy.storage import read_files
from offbeat.policy.written.names import refuse_written
from offbeat.tracking.html.report import write_verdict
from offbeat.tracking.registry import ModelName, Registry, name_of
from offbeat.tracking.run_files import PROMOTION_FORMAT, RunFiles
from offbeat.tracking.tracker import tracking_uri
from offbeat.training.hooks.reporting import never_fatal
from offbeat.training.lineage import Lineage
from offbeat.workflows.contests import Challenge, common_options
from offbeat.workflows.questions import SelectSettings
from offbeat.workflows.selection import Entry, PathLike, judged, writable_page

logger = logging.getLogger(__name__)

RISK = 0.025  # as of one verdict
_REPLACED = "offbeat.replaced."  # with an alias, the name of a version's tag


def promote(
    run: PathLike,
    to: str,
    *,
    if_better: bool = False,
    data: Any = None,
    risk: float = RISK,
    report: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Point the alias `to`, models:/NAME@ALIAS, at a run's policy or at a version of that model.

    With `if_better`, only if it beats the present champion on `data`, or the logged policy if there
    is none, and every guard holds. Over all its challengers, a champion loses to one that is no
    better with a chance of `risk` at most. `options` are those of `select`.
    """
    target = _alias(to)
    if if_better != (data is not None) or (not if_better and (options or report)):
        raise InputError("--if-better and --data go together, and the verdict's options with them.")
    if not 0 < risk < 0.5:
        raise InputError(f"--risk is a chance above 0 and below 0.5, not {risk}.")
    if odd := [name for name in ("against", "checkpoints") if options.get(name)]:
        raise InputError(f"promote takes no --{odd[0]}: it sets one policy against the champion.")
    own = {name: options.pop(name) for name in SelectSettings.model_fields if name in options}
    settings = SelectSettings(**own)
    page = writable_page(Path(report).expanduser()) if report else None
    files = None if is_registered(run) else _finished(run)
    registry = Registry(tracking_uri(None, files), create=files is not None)
    with _alone(registry, target):
        challenger = Entry(os.fspath(run), files) if files else _version(registry, run, target)
        champion = registry.found(target)
        rival = champion and if_better and Entry.registered(registry, champion)
        result = _begun(target, champion, challenger)
        if champion and _is_champion(registry, champion, challenger):
            if page:
                logger.warning("There is nothing to judge, so %s is not written.", page)
            return result | {"promoted": True, "version": str(champion.version)}
        if if_better:
            settings = settings.model_copy(update={"against": rival.path if rival else None})
            contest = Challenge(registry, target, champion, _digest(challenger), settings, risk)
            if rival and rival.run and challenger.run:
                options = common_options(challenger.run, rival.run, options)
            how = {key: options.pop(key) for key in ("env", "backend", "device") if key in options}
            rivals = [rival] if rival else []
            verdict = judged([challenger], rivals, data, settings, options, contest, **how)
            result |= verdict | contest.count(verdict["verdict"])
        result["promoted"] = result["moved"] = not if_better or result["accepted"]
        _carry_out(registry, target, challenger, result)
    if page:
        write_verdict(result, page)
    return result


def go_back(to: str) -> dict[str, Any]:
    """Point the alias at the version that its present one replaced."""
    target, registry = _alias(to), Registry()
    with _alone(registry, target):
        champion = registry.version(target)
        if not (earlier := champion.tags.get(f"{_REPLACED}{target.alias}")):
            raise InputError(
                f"{name_of(champion)} replaced no other as {target.alias}. Name a version, as in: "
                f"offbeat promote models:/{target.name}/1 --to {target}"
            )
        entry = _version(registry, str(ModelName(target.name, version=earlier)), target)
        result = _begun(target, champion, entry) | {"promoted": True, "moved": True, "back": True}
        _carry_out(registry, target, entry, result)
    return result


def _alias(to: str) -> ModelName:
    if not (is_registered(to) and (target := ModelName.parse(to)).alias):
        raise InputError(f"--to {printable(to)}: name an alias, as in models:/NAME@champion.")
    if re.fullmatch(r"(?i)latest|v\d+", target.alias):
        raise InputError(f"--to {to}: MLflow keeps that alias for itself. Choose another.")
    return target


def _finished(run: PathLike) -> RunFiles:
    refuse_written(run)
    files = RunFiles.existing(Path(run))
    if files.is_sweep:
        raise InputError(f"{run}: this is a sweep. Name one of its members.")
    if files.is_running or files.result().get("status") != "finished":
        raise InputError(f"{run}: its job has not finished, so it has no policy to promote.")
    return files


def _version(registry: Registry, name: PathLike, target: ModelName) -> Entry:
    if (model := ModelName.parse(os.fspath(name))).name != target.name:
        raise InputError(f"{model}: an alias of {target.name} can only name one of its versions.")
    return Entry.registered(registry, registry.version(model))


@contextmanager
def _alone(registry: Registry, target: ModelName) -> Iterator[None]:
    """Among this user's promotions on this machine. MLflow has no lock of its own."""
    key = hashlib.sha256(repr((os.getuid(), registry.uri, target.name)).encode()).hexdigest()
    with FileLock(Path(gettempdir(), f"offbeat-promote-{key[:16]}.lock")):
        yield


def _digest(entry: Entry) -> str:
    files, _ = read_files(entry.download or entry.path)
    return hashlib.sha256(b"".join(files.values())).hexdigest()


def _is_champion(registry: Registry, champion: Any, challenger: Entry) -> bool:
    if challenger.download or not challenger.run:
        return challenger.path == name_of(champion)
    is_of_run = champion.run_id == challenger.run.link().run_id
    return is_of_run and _digest(Entry.registered(registry, champion)) == _digest(challenger)


def _begun(target: ModelName, champion: Any, challenger: Entry) -> dict[str, Any]:
    return {
        "to": str(target),
        "challenger": challenger.path,
        "previous": str(champion.version) if champion else None,
        "version": str(champion.version) if champion else None,  # that the alias ends on
        "promoted": False,  # whether that is the challenger
        "moved": False,
    }


def _carry_out(registry: Registry, target: ModelName, entry: Entry, result: dict[str, Any]) -> None:
    from offbeat.tracking.sinks.mlflow_promotion import Record

    assert entry.run is not None
    lineage, version = Lineage.of(entry.run), None
    if result["promoted"]:
        if entry.download:
            version = registry.version(ModelName.parse(entry.path))
        else:
            version = registry.register(entry.run, target.name)
        _check_usable(registry, version, result["previous"])
        result["version"] = str(version.version)
    result["lineage"] = {
        "run_id": version.run_id if version else entry.run.link().run_id,
        "init_from": entry.run.settings().get("init_from"),
        "trained_on": [
            {"source": each.source, "digest": each.digest, "files": len(each.files)}
            for each in (*lineage.own, *lineage.ancestors)
        ],
    }
    experiment = (entry.run.settings().get("mlflow") or {}).get("experiment")
    with registry.asking():
        record = Record(registry.client, registry.store, experiment, result)
        result["mlflow_run_id"] = record.run_id
        if version:
            _move(registry, target, version, result)
    with never_fatal("The promotion's run in MLflow is left open"):
        record.close()
    if not entry.download:
        with never_fatal(f"The promotion cannot be kept in {entry.run.path}"):
            entry.run.write_json(entry.run.promotion_file, PROMOTION_FORMAT.header() | result)


def _check_usable(registry: Registry, version: Any, previous: str | None) -> None:
    """A server will load it from the registry, and get the requests of the earlier champion."""
    takes = Entry.registered(registry, version).policy().spec.observations.raw_names
    with suppress(OffbeatError):  # a broken champion is a reason to go on
        earlier = previous and registry.found(ModelName(version.name, version=previous))
        given = Entry.registered(registry, earlier).policy().spec.observations if earlier else None
        if given and takes != given.raw_names:
            logger.warning(
                "The new champion takes %s, and the earlier one %s. Its callers have to change.",
                *(listing(takes), listing(given.raw_names)),
            )


def _move(registry: Registry, target: ModelName, version: Any, result: dict[str, Any]) -> None:
    registry.tag(target.name, version, "offbeat.promotion", result["mlflow_run_id"])
    # Going back must not make the rejected version the one to go back to.
    if result["previous"] and str(version.version) not in _reigns(registry, target):
        registry.tag(target.name, version, f"{_REPLACED}{target.alias}", result["previous"])
    now = registry.found(target)
    if (now and str(now.version)) != result["previous"]:
        raise TrainingError(f"{target} was moved by another meanwhile. Run this again.")
    registry.client.set_registered_model_alias(target.name, target.alias, version.version)


def _reigns(registry: Registry, target: ModelName) -> list[str]:
    """The champion's version, the one that it replaced, and so on."""
    found, version = list[str](), registry.found(target)
    while version and str(version.version) not in found:
        found.append(str(version.version))
        earlier = version.tags.get(f"{_REPLACED}{target.alias}")
        version = earlier and registry.found(ModelName(target.name, version=earlier))
    return found
