"""A policy as one file that runs without offbeat: ONNX, or a `torch.export` program."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from offbeat import __version__
from offbeat.algos.acting import CENTRES, drawn
from offbeat.algos.nets.flows import Drawn, FromNoise
from offbeat.core.offers import KEY_SIZE, Offers
from offbeat.core.spaces import CandidateSet, Continuous, Discrete, choices_of
from offbeat.errors import InputError, TrainingError, listing, printable, require_extra
from offbeat.policy.chunks import PLAN, PLAYED, Replanned
from offbeat.policy.graph import PolicyGraph
from offbeat.policy.limiting import PREVIOUS
from offbeat.policy.naming import with_codes
from offbeat.policy.observations import Rows
from offbeat.policy.policy import LAST_KNOWN, Policy, torch_generator
from offbeat.policy.storage import drafting

Format = Literal["onnx", "pt2"]
Inputs = dict[str, np.ndarray]
_Run = Callable[[Inputs], list[np.ndarray]]  # gives the action, and then the next state

METADATA_KEY = "offbeat"
OPSET = 18  # the oldest that torch exports to without converting
TOLERANCE = 1e-5
_FLOW_TOLERANCE = 1e-3  # a flow draws near starts apart, and rounding errors with them
_CHECKED_BATCHES = (1, 7, 64)
_LISTS = ("mask", "candidates")


def check_exportable(kind: str) -> None:
    if kind not in ("onnx", "pt2"):
        raise InputError(f"The format is onnx or pt2, not {kind!r}.")
    if kind == "onnx":
        require_extra("onnx", "onnx", "onnxscript", "onnxruntime")


def export_policy(policy: Policy, kind: Format, out: str | os.PathLike[str]) -> dict[str, Any]:
    """Write the greedy policy, once the file has acted as it does. Returns the file's metadata."""
    check_exportable(kind)
    try:
        with drafting(Path(out).expanduser(), f".{kind}") as draft:
            graph = PolicyGraph(policy)
            example = random_inputs(graph, 2)
            metadata = _metadata(graph, example)
            write = _write_onnx if kind == "onnx" else _write_pt2
            with warnings.catch_warnings(action="ignore"):
                _check(graph, write(_traced(graph, example), metadata, draft))
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}.") from None
    return metadata


def expectations(metadata: dict[str, Any]) -> list[str]:
    """What whoever runs the file has to do to a log's columns first, in sentences."""
    names, lines = [field["name"] for field in metadata["obs"]], []
    if "derived" in metadata or any(name.startswith("-") for name in names):
        lines.append(f"obs holds {listing(names, most=30)}, in that order.")
    if "derived" in metadata:
        lines.append("The file runs no SQL, so derive these columns yourself:")
        lines += [
            f"  {printable(c['name'])} = {printable(c['sql'], 999)}" for c in metadata["derived"]
        ]
    if "filling" in metadata:
        lines.append("Give a missing number as NaN, and the file fills it.")
    if LAST_KNOWN in metadata.get("initial_state", ()):
        lines.append(
            f"state.{LAST_KNOWN} is NaN at an episode's first step, and after that the last "
            f"step's next_state.{LAST_KNOWN}."
        )
    if PREVIOUS in metadata.get("initial_state", ()):
        lines.append(
            f"state.{PREVIOUS} is what max_change is measured from: the last step's "
            f"next_state.{PREVIOUS}, or NaN if there is none."
        )
    if PLAN in metadata.get("initial_state", ()):
        lines.append(
            f"It plays chunks of actions. state.{PLAN} and state.{PLAYED} are 0 at an episode's "
            "first step, and after that the last step's next_state."
        )
    if "candidates" in metadata["inputs"]:
        features = listing((field["column"] for field in metadata["actions"]["fields"]), most=30)
        lines.append(
            f"Each candidate holds {features}, in that order, and mask marks the places that are "
            "filled. The action is a position in the list. Of equal scores the first wins."
        )
    if len(parts := [n for n in metadata.get("outputs", ()) if n.startswith("action.")]):
        lines.append(f"It gives {listing(parts, most=30)}.")
    if coded := metadata.get("outputs_of_positions"):
        lines.append(f"A choice in {listing(coded)} is a position among the metadata's labels.")
    return lines


def random_inputs(graph: PolicyGraph, rows: int) -> Inputs:
    """Observations like the log's, as an exported file takes them."""
    spec, random = graph.policy.spec, np.random.default_rng(rows)
    space, moments, inputs = spec.observations, spec.statistics.obs, Inputs()
    axes = (rows, space.history) if space.history > 1 else (rows,)
    if space.is_empty:
        inputs["obs"] = np.zeros((*axes, 0), np.float32)
    elif space.size:
        centre, spread = (moments.mean, moments.std) if moments.count else (0, 1)
        numbers = centre + spread * random.standard_normal((*axes, space.size))
        numbers = numbers[..., : space.raw_size]
        for position, low, high in spec.statistics.fences:
            if position < space.raw_size:
                numbers[..., position] += (high - low) * random.integers(-1, 2, axes)
        if space.filling:
            numbers[random.random(numbers.shape) < 0.2] = np.nan
        for position, words in space.vocabularies.items():
            numbers[..., position] = random.integers(-1, len(words), axes)
        inputs["obs"] = numbers.astype(np.float32)
    for index, image in enumerate(space.images):
        inputs[f"image_{index}"] = random.integers(256, size=(*axes, *image.shape), dtype=np.uint8)
    if spec.has_masks:
        draws = random.random((rows, spec.actions.size))
        inputs["mask"] = (draws > 0.5) | (draws == draws.max(1, keepdims=True))
        if spec.limits and isinstance(spec.actions, Discrete):
            inputs["mask"][:, graph.policy.limiter.within(spec.actions).argmax()] = True
    if graph.takes_lists and isinstance(spec.actions, CandidateSet):
        inputs |= _random_candidates(spec.actions, rows, random)
    for name, each in drawn(graph.policy.noise, rows, torch_generator(random)).items():
        inputs[f"noise.{name}"] = each.numpy()
    for name, each in graph.policy.initial_state.items():
        state = np.repeat(each.numpy()[None], rows, axis=0)
        if each.is_floating_point():  # others may be indices, and have to stay in their range
            state += random.random(state.shape)
        inputs[f"state.{name}"] = state
    if spec.chunk > 1:
        plan = random.random((rows, *graph.policy.first_state[PLAN].shape), np.float32)
        inputs[f"state.{PLAN}"] = plan.round() if choices_of(spec.actions) else plan
        inputs[f"state.{PLAYED}"] = np.arange(rows) * spec.chunk // 2
    if space.filling and space.filling.carried:
        seen = inputs["obs"].reshape(rows, space.history, -1)[::-1, -1]
        inputs[f"state.{LAST_KNOWN}"] = seen[:, list(space.filling.carried)].copy()
    if PREVIOUS in graph.policy.first_state:
        if isinstance(actions := spec.actions, Continuous):
            previous = random.uniform(actions.low, actions.high, (rows, actions.size))
        else:
            previous = random.choice(np.array(choices_of(actions)[0].labels, float), (rows, 1))
        is_first = random.random((rows, 1)) < 0.2
        inputs[f"state.{PREVIOUS}"] = np.where(is_first, np.nan, previous).astype(np.float32)
    return inputs


def _random_candidates(space: CandidateSet, rows: int, random: np.random.Generator) -> Inputs:
    axes = (rows, rows % 9 + 1)
    features = random.normal(space.shift or 0, space.scale or 1, (*axes, space.features.size))
    for position in space.gaps:
        features[random.random(axes) < 0.2, position] = np.nan
    for position, words in space.features.vocabularies.items():
        features[..., position] = random.integers(-1, len(words), axes)
    mask = np.arange(axes[1]) <= random.integers(axes[1], size=(rows, 1))
    return {"mask": mask, "candidates": features.astype(np.float32)}


def as_rows(policy: Policy, inputs: Inputs) -> Rows:
    space, first = policy.spec.observations, next(iter(inputs.values()))
    axes = first.shape[: 1 + (space.history > 1)]
    count = int(np.prod(axes))
    images = [each.reshape(count, -1) for name, each in inputs.items() if name.startswith("image")]
    numbers = inputs["obs"].reshape(count, -1) if space.size else np.zeros((count, 1), np.float32)
    return Rows(numbers, np.hstack(images or [np.zeros((count, 0), np.uint8)]), axes)


def _traced(graph: PolicyGraph, example: Inputs) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    tensors = tuple(map(torch.tensor, example.values()))
    lists = {0: batch, 1: torch.export.Dim("places")} if graph.takes_lists else {0: batch}
    shapes = tuple(lists if name in _LISTS else {0: batch} for name in example)
    try:
        return torch.export.export(graph, tensors, dynamic_shapes=(shapes,))
    except Exception as error:  # a user's own network can fail in any way
        cause = str(error).strip().partition("\n")[0]
        raise TrainingError(f"torch cannot export this policy: {cause}") from error


def _write_pt2(program: Any, metadata: dict[str, Any], file: Path) -> _Run:
    program.example_inputs = None  # they would be stored as a pickle
    torch.export.save(program, file, extra_files={METADATA_KEY: json.dumps(metadata)})
    module = torch.export.load(file).module()

    def run(inputs: Inputs) -> list[np.ndarray]:
        found = module(*map(torch.tensor, inputs.values()))
        return [each.numpy() for each in (found if isinstance(found, tuple) else [found])]

    return run


def _write_onnx(program: Any, metadata: dict[str, Any], file: Path) -> _Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    inputs, outputs = list(metadata["inputs"]), metadata.get("outputs", ["action"])
    names: dict[str, Any] = {"input_names": inputs, "output_names": outputs}
    exported = torch.onnx.export(program, **names, opset_version=OPSET, verbose=False)
    assert exported is not None
    _name_axes(exported.model.graph)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    exported.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    exported.save(file, external_data=False)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def _name_axes(graph: Any) -> None:
    """Torch numbers the sizes that may vary, as in s21."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        free = [str(size) for size in value.shape if not isinstance(size, int)]
        names |= dict(zip(free, ("batch", "places"), strict=False))
    made = (value for node in graph.all_nodes() for value in node.outputs)
    for value in (each for each in (*graph.inputs, *made) if each.shape is not None):
        value.shape = type(value.shape)([names.get(str(size), size) for size in value.shape])


def _check(graph: PolicyGraph, run: _Run) -> None:
    policy, space, parts = graph.policy.unnamed, graph.policy.spec.actions, len(graph.actions.names)
    is_flow = any(isinstance(each, FromNoise) for each in policy.networks.values())
    tolerance = _FLOW_TOLERANCE if is_flow else TOLERANCE
    for rows in (*_CHECKED_BATCHES, *([9] if graph.takes_lists else [])):
        inputs = random_inputs(graph, rows)
        seen, mask, outputs = as_rows(policy, inputs), inputs.get("mask"), run(inputs)
        found, found_state = graph.actions.meant_by(outputs[:parts]), outputs[parts:]
        noise = {name: inputs[f"noise.{name}"] for name in policy.noise}
        state = {name: inputs[f"state.{name}"] for name in policy.first_state}
        offers = None
        if graph.takes_lists:
            filled, mask = inputs["mask"], None
            values = np.pad(inputs["candidates"][filled], ((0, 0), (0, KEY_SIZE)))
            offers = Offers(values, filled.sum(axis=1))
        expected, later = policy.step(seen, mask, noise=noise, state=state, candidates=offers)
        if isinstance(space, Continuous):
            # Scaled by the range, since float32 has no more digits for an action near 0 in it.
            span = np.maximum(policy.scalers.action.scale if policy.scalers.action else 1, 1)
            both = with_codes(space, found), with_codes(space, expected)
            agrees = np.isclose(*both, tolerance, tolerance * span)
        else:
            found = graph.labels_of(found) if graph.holds_items else found
            agrees = found == expected
            if policy.has_density:  # of two actions that tie, either may be chosen
                own, best = (
                    policy.log_prob(seen, each, mask, state=state, candidates=offers)
                    for each in (found, expected)
                )
                agrees = own >= best - TOLERANCE
        carries = [
            _is_same_state(own, later[name], tolerance)
            for own, name in zip(found_state, state, strict=True)
        ]
        is_right = np.all([agrees.reshape(rows, -1).all(1), *carries], axis=0)
        if is_flow:  # of two draws that tie, either may be chosen
            options = policy.distribution(seen, noise=noise, state=state)[0]
            if isinstance(options, Drawn | Replanned):
                is_right |= options.is_close_call(TOLERANCE).numpy()
        if found.shape != expected.shape or not is_right.all():
            raise TrainingError(
                "The exported file does not act as the policy does, and is not kept."
            )


def _is_same_state(found: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    """For each row."""
    if found.shape != expected.shape:
        return np.zeros(len(expected), bool)
    slack = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.isclose(found, expected, 0, slack, equal_nan=True).reshape(len(found), -1).all(1)


def _metadata(graph: PolicyGraph, example: Inputs) -> dict[str, Any]:
    spec, noise, state = graph.policy.spec, graph.policy.noise, graph.policy.first_state
    metadata = {
        "format": "offbeat export",
        "format_version": 1,
        "written_by": __version__,
        "algorithm": graph.policy.algorithm.name,
        "inputs": {
            name: {"dtype": str(each.dtype), "shape": _shape(graph, name, each)}
            for name, each in example.items()
        },
        "obs": [
            {"name": field.name, "shape": field.shape, "categories": field.categories}
            for field in spec.observations.fields
        ],
        "images": [image.name for image in spec.observations.images],
        "actions": asdict(spec.actions),
        "actions_are_positions": graph.gives_positions,
    }
    if noise or state or spec.has_rich_actions:
        metadata |= {
            "format_version": 3 if spec.has_rich_actions else 2,
            "outputs": [*graph.actions.names, *(f"next_state.{name}" for name in state)],
            "noise": {
                name: {"kind": each.kind, "centre": CENTRES[each.kind]}
                for name, each in noise.items()
            },
            "initial_state": {  # JSON has no NaN
                name: np.where(each.isnan(), None, each).tolist()  # type: ignore[call-overload]
                for name, each in state.items()
            },
        }
    if spec.names_actions:
        metadata["outputs_of_positions"] = graph.actions.positional
    if spec.limits:
        metadata["limits"] = list(map(asdict, spec.limits))
    if derivation := spec.observations.derivation:
        metadata["derived"] = [{"name": name, "sql": sql} for name, sql in derivation.columns]
        metadata["derived_from"] = dict(derivation.inputs)
    if filling := spec.observations.filling:
        metadata["filling"] = asdict(filling)
    return metadata


def _shape(graph: PolicyGraph, name: str, example: np.ndarray) -> list[int | None]:
    free = 1 + (graph.takes_lists and name in _LISTS)
    return [*[None] * free, *example.shape[free:]]
