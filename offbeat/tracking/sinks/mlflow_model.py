"""A stored policy as an MLflow model. It is made from the files alone, without torch."""

from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import mlflow.pyfunc
import numpy as np
import pandas as pd
from mlflow.entities import LoggedModelOutput
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, DataType, Schema, TensorSpec
from mlflow.types.schema import AnyType, Array

from offbeat.core.spaces import MASK_KEY, CandidateSet, Continuous, Discrete, field_offsets
from offbeat.core.spec import DataSpec
from offbeat.policy.limiting import Limiter
from offbeat.policy.lookup import may_be_missing
from offbeat.policy.naming import paths_of
from offbeat.policy.storage import DESCRIPTION_FILE, FORMAT

_PACKAGE = Path(__file__).parents[2]
_NEEDED = ("mlflow", "numpy", "pydantic", "safetensors", "torch")
_FOR_SQL = ("duckdb", "pyarrow")


def log_policy(client: Any, run: Any, policy: Path, step: int) -> str:
    """Returns the model's URI. It carries the code that acts, for hosts without offbeat."""
    description = FORMAT.loads((policy / DESCRIPTION_FILE).read_bytes(), str(policy))
    signature, example = _interface(description.spec)
    needed = _NEEDED + (_FOR_SQL if description.spec.observations.derivation else ())
    run_id = run.info.run_id
    try:
        model_id = client.create_logged_model(run.info.experiment_id, "policy", run_id).model_id
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        model_id = None  # MLflow 2 keeps models among a run's artifacts
    with TemporaryDirectory() as scratch:
        code = f"{scratch}/code.zip"
        with ZipFile(code, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
            for file in _PACKAGE.rglob("*.py"):
                archive.write(file, file.relative_to(_PACKAGE.parent))
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            python_model=str(Path(__file__).with_name("mlflow_model_script.py")),
            artifacts={"policy": str(policy), "code": code},
            signature=signature,
            input_example=example,
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in needed],
            mlflow_model=Model(run_id=run_id, model_id=model_id),
        )
        if model_id is None:
            # A registered version points to this folder, so a resumed run must not write over it.
            folder = f"policy-{description.weights_file_sha256[:12]}"
            client.log_artifacts(run_id, f"{scratch}/model", folder)
            return f"runs:/{run_id}/{folder}"
        client.log_model_artifacts(model_id, f"{scratch}/model")
    client.finalize_logged_model(model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step)])
    return f"models:/{model_id}"


def register(client: Any, name: str, model_uri: str, run_id: str) -> str:
    """The model's version under that name, which is a new one only if it has none yet."""
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        try:
            client.get_registered_model(name)  # one may have the right to add versions only
        except MlflowException:
            raise error from None
    if model_uri.startswith("runs:/"):
        artifacts, model_id = client.get_run(run_id).info.artifact_uri, None
        source = f"{artifacts}/{model_uri.rpartition('/')[2]}"
    else:
        model_id = model_uri.removeprefix("models:/")
        source = client.get_logged_model(model_id).artifact_location
    for known in client.search_model_versions(f"run_id = '{run_id}'"):
        if (known.name, known.source) == (name, source):
            return str(known.version)
    return str(client.create_model_version(name, source, run_id, model_id=model_id).version)


def _interface(spec: DataSpec) -> tuple[ModelSignature, Any]:
    """One array for an observation that is one; otherwise a frame with the log's column names."""
    space, mean = spec.observations, np.array(spec.statistics.obs.mean or 0.0)
    window = (space.history,) if space.history > 1 else ()
    cells: dict[str, np.ndarray] = {}
    optional = set()
    for offset, field in zip(field_offsets(space.fields), space.fields, strict=True):
        typical = np.resize(mean, space.size)[offset : offset + field.size].reshape(field.shape)
        name = field.name.removeprefix("-")
        if name != field.name:
            typical = np.array(typical < 0.5) if field.boolean else -typical
        cell = np.array(field.categories[0]) if field.categories else typical
        if not space.is_derived(field):
            cells[name] = np.broadcast_to(cell, window + field.shape)
            optional |= {name} if may_be_missing(space, field) else set()
    for image in (image for image in space.images if not space.is_derived(image)):
        cells[image.name] = np.zeros(window + image.shape, np.uint8)
    if spec.has_masks:
        cells[MASK_KEY] = np.ones((*window, spec.actions.size), bool)
    types = {name: _column_type(cell) for name, cell in cells.items()}
    # The policy checks these itself, and no made-up row need suit the SQL or the items.
    raw = dict.fromkeys(dict(space.derivation.inputs if space.derivation else ()), AnyType())
    optional |= raw.keys() if space.filling else set()
    if isinstance(spec.actions, CandidateSet) and spec.actions.column:
        raw[spec.actions.column] = AnyType()
    for name in Limiter(spec).previous_fields.keys() - types.keys() - raw.keys():
        raw[name] = AnyType()
        optional.add(name)
    if raw:
        return _frame_signature(types | raw, optional, spec), None
    if not cells:
        return ModelSignature(outputs=_outputs(spec)), None
    [first, *others] = cells.values()
    is_negated = any(field.column.startswith("-") for field in space.fields)
    if not others and first.ndim and first.dtype.kind != "U" and not (is_negated or space.is_empty):
        example = first[None].astype(np.uint8 if space.images else np.float32)
        inputs = Schema([TensorSpec(example.dtype, (-1, *first.shape))])
        return ModelSignature(inputs, _outputs(spec)), example
    frame = pd.DataFrame({name: [cell.tolist()] for name, cell in cells.items()})
    return _frame_signature(types, optional, spec), frame


def _frame_signature(types: dict[str, Any], optional: set[str], spec: DataSpec) -> ModelSignature:
    columns = [ColSpec(kind, name, name not in optional) for name, kind in types.items()]
    return ModelSignature(Schema(list(columns)), _outputs(spec))


def _column_type(cell: np.ndarray) -> Any:
    kinds = {"U": DataType.string, "b": DataType.boolean, "u": DataType.long}
    kind: Any = kinds.get(cell.dtype.kind, DataType.double)
    for _ in cell.shape:
        kind = Array(kind)
    return kind


def _outputs(spec: DataSpec) -> Schema:
    space, fields = spec.actions, spec.action_fields
    if spec.names_actions:
        return Schema([ColSpec(AnyType(), ".".join(path)) for path in paths_of(fields)])
    if isinstance(space, CandidateSet):
        is_text = space.id_name and not space.has_whole_ids
        return Schema([TensorSpec(np.dtype(str if is_text else np.int64), (-1,))])
    if isinstance(space, Continuous):
        return Schema([TensorSpec(np.dtype(np.float32), (-1, *space.shape))])
    parts = [space] if isinstance(space, Discrete) else space.parts
    dtype = np.array([part.labels[0] for part in parts]).dtype
    shape = (-1,) if isinstance(space, Discrete) else (-1, space.size)
    return Schema([TensorSpec(np.dtype(str) if dtype.kind == "U" else dtype, shape)])
