"""Policies in MLflow's model registry. Importing this does not import MLflow."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from offbeat.core.uris import public_uri
from offbeat.errors import InputError, TrainingError, listing, printable, require_package
from offbeat.policy.storage import DESCRIPTION_FILE
from offbeat.tracking.run_files import RunFiles
from offbeat.tracking.tracker import patience, prepare_environment, tracking_uri

_NAME = re.compile(r"models:/(?P<name>[^/]+?)(@(?P<alias>[\w-]+)|/(?P<version>\d{1,9}))/?", re.A)
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")  # a missing alias is the latter

_downloads: dict[tuple[str, str], TemporaryDirectory[str]] = {}


@dataclass(frozen=True)
class ModelName:
    name: str
    alias: str | None = None
    version: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _NAME.fullmatch(text)):
            raise InputError(
                f"{printable(text)}: name a registered model as models:/NAME@ALIAS or "
                "models:/NAME/VERSION."
            )
        return cls(**found.groupdict())

    def __str__(self) -> str:
        return f"models:/{self.name}" + (f"@{self.alias}" if self.alias else f"/{self.version}")


class Registry:
    """That of `MLFLOW_REGISTRY_URI`, or else of the store, which by default is a job's."""

    def __init__(self, store: str | None = None, create: bool = False) -> None:
        require_package("mlflow", "A models:/ name cannot be read without it.")
        prepare_environment()
        from offbeat.tracking.sinks import mlflow_client

        self.store = tracking_uri(store)
        self.uri = mlflow_client.registry_uri(self.store)
        self.shown = public_uri(self.uri)
        if (file := mlflow_client.database_of(self.uri)) and not (create or file.exists()):
            raise InputError(
                f"There is no model registry at {self.shown}. Name yours in MLFLOW_TRACKING_URI "
                "or MLFLOW_REGISTRY_URI."
            )
        with self.asking():
            self.client = mlflow_client.client_for(self.store)

    @contextmanager
    def asking(self) -> Iterator[None]:
        from offbeat.tracking.sinks.mlflow_client import failures_explained

        # MLflow's own 7 retries would wait minutes for a dead server.
        with patience(4), failures_explained(self.store, f"MLflow at {self.shown}: "):
            yield

    def found(self, model: ModelName) -> Any:
        """MLflow's `ModelVersion`, or None."""
        with self.asking(), _unless_absent():
            if model.alias:
                return self.client.get_model_version_by_alias(model.name, model.alias)
            return self.client.get_model_version(model.name, model.version)
        return None

    def version(self, model: ModelName) -> Any:
        if found := self.found(model):
            return found
        known = "It has no model of that name."
        with self.asking(), _unless_absent():
            aliases = self.client.get_registered_model(model.name).aliases
            known = f"That model's aliases are: {listing(aliases) or 'none'}."
        raise InputError(f"{printable(str(model))} is not in the registry at {self.shown}. {known}")

    def register(self, run: RunFiles, name: str) -> Any:
        """The version that holds the run's policy. The store first gets what it lacks."""
        from offbeat.tracking.sinks.mlflow_run import Sink

        try:
            Sink(run.path.absolute(), self.store, name).send(is_running=False)
        except TrainingError as error:
            raise TrainingError(f"MLflow at {public_uri(self.store)}: {error}") from error
        return self.version(ModelName(name, version=run.link().registered[name]))

    def tags(self, name: str, version: Any) -> dict[str, str]:
        """The version's or, without one, the model's."""
        with self.asking(), _unless_absent():
            if version:
                return dict(self.client.get_model_version(name, version.version).tags)
            return dict(self.client.get_registered_model(name).tags)
        return {}

    def tag(self, name: str, version: Any, key: str, text: str) -> None:
        from mlflow.exceptions import MlflowException

        with self.asking():
            if version:
                self.client.set_model_version_tag(name, version.version, key, text)
                return
            with suppress(MlflowException):  # it exists; any other cause stops the next call too
                self.client.create_registered_model(name)
            self.client.set_registered_model_tag(name, key, text)

    def download(self, version: Any, folder: Path, with_records: bool = True) -> None:
        """Make the empty `folder` a run's, with the policy and what MLflow has of its records."""
        from mlflow.artifacts import download_artifacts

        files, client = RunFiles(folder), self.client
        with self.asking(), TemporaryDirectory() as scratch:
            source = client.get_model_version_download_uri(version.name, version.version)
            stores = {"tracking_uri": self.store, "registry_uri": self.uri}
            model = Path(download_artifacts(source, dst_path=scratch, **stores))
            if not (found := next(model.glob(f"artifacts/*/{DESCRIPTION_FILE}"), None)):
                raise InputError(f"{name_of(version)}: this model is no policy of offbeat's.")
            shutil.copytree(found.parent, files.policy)
            files.progress_file.touch()
            wanted = {each.name for each in (files.job_file, files.facts_file)}
            wanted.add(files.distributions_file.name)
            with _unless_absent():  # the registry may have outlived the run
                present = (
                    client.list_artifacts(version.run_id) if version.run_id and with_records else ()
                )
                for name in wanted & {each.path for each in present}:
                    client.download_artifacts(version.run_id, name, str(folder))
            if not files.job_file.exists():
                files.job_file.write_text("{}")

    def folder(self, version: Any) -> Path:
        """It lasts as long as this process."""
        if (key := (self.uri, version.source)) not in _downloads:
            scratch = TemporaryDirectory(prefix="offbeat-model-")
            self.download(version, Path(scratch.name))
            _downloads[key] = scratch
        return Path(_downloads[key].name)


def name_of(version: Any) -> str:
    return str(ModelName(version.name, version=str(version.version)))


def pinned(model: str, store: str | None = None) -> str:
    """The name of the version that `model` stands for at this moment."""
    name = ModelName.parse(model)
    return name_of(Registry(store).version(name)) if name.alias else str(name)


def folder_of(model: str, store: str | None = None) -> Path:
    name, registry = ModelName.parse(model), Registry(store)
    return registry.folder(registry.version(name))


@contextmanager
def _unless_absent() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code not in _ABSENT:
            raise
