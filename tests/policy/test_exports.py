"""Every form of a policy acts as `Policy.act` does."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from offbeat import InputError, Policy, TrainingError, errors, export_policy
from offbeat.core.frozen import FrozenModule
from offbeat.core.spaces import MASK_KEY, field_offsets
from offbeat.policy.export import as_rows, random_inputs
from offbeat.policy.graph import PolicyGraph
from tests.algos.toys import FLOWS, SHIPPED_CASES
from tests.policy.policies import assert_same_actions, policy_of

# test_decisions.py has the actions that are no plain array, and test_chunks.py flows and states.
EVERY_CASE = [
    *(
        case
        for case in SHIPPED_CASES
        if case[1] not in ("candidates", "mixed") and case[0] not in (*FLOWS, "dt")
    ),
    ("iql", "words"),
    ("bc", "only an image"),
]
QUICK_CASES = [
    ("bcq", "masked"),
    ("cql", "images, continuous"),
    ("iql", "words"),
    ("bc", "multi-discrete"),
]

WITHOUT_OFFBEAT = """
import pickle, sys
sys.modules["offbeat"] = None
import onnxruntime, torch
results = []
for stem, inputs in pickle.load(sys.stdin.buffer):
    session = onnxruntime.InferenceSession(f"{stem}.onnx")
    program = torch.export.load(f"{stem}.pt2").module()
    by_torch = program(*map(torch.tensor, inputs.values())).numpy()
    results.append([session.run(None, inputs)[0], by_torch])
sys.stdout.buffer.write(pickle.dumps(results))
"""


def for_mlflow(policy, inputs):
    space, columns = policy.spec.observations, {}
    for offset, field in zip(field_offsets(space.fields), space.fields, strict=True):
        cells = inputs["obs"][..., offset : offset + field.size].reshape(
            *inputs["obs"].shape[:-1], *field.shape
        )
        columns[field.name] = (
            np.array([*field.categories, "?"])[cells.astype(int)] if field.categories else cells
        )
    columns |= {image.name: inputs[f"image_{n}"] for n, image in enumerate(space.images)}
    columns |= {MASK_KEY: inputs["mask"]} if "mask" in inputs else {}
    if len(columns) == 1:
        return next(iter(columns.values()))
    return pd.DataFrame({name: cells.tolist() for name, cells in columns.items()})


@pytest.mark.filterwarnings("ignore:road was never")
@pytest.mark.parametrize(
    "cases", [QUICK_CASES, pytest.param(EVERY_CASE, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_onnx_torch_export_and_the_mlflow_model_agree_with_the_policy(tmp_path, cases):
    import mlflow

    from offbeat.tracking.sinks.mlflow_model import log_policy

    mlflow.set_tracking_uri(uri := f"sqlite:///{tmp_path / 'mlflow.db'}")
    client, asked, expected = mlflow.MlflowClient(uri), [], []
    run = client.create_run(client.create_experiment("models", str(tmp_path / "artifacts")))
    for index, case in enumerate(cases):
        policy, stem = policy_of(*case), tmp_path / str(index)
        policy.save(stem)
        model, graph = (
            mlflow.pyfunc.load_model(log_policy(client, run, stem, 0)),
            PolicyGraph(policy),
        )
        assert len(model.predict(model.input_example)) == 1
        for kind in ("onnx", "pt2"):
            export_policy(policy, kind, f"{stem}.{kind}")
        for inputs in (random_inputs(graph, rows) for rows in (1, 7)):
            actions = policy.act(as_rows(policy, inputs), inputs.get("mask"))
            assert_same_actions(model.predict(for_mlflow(policy, inputs)), actions)
            asked.append((str(stem), inputs))
            expected.append((graph, actions))
    mlflow.set_tracking_uri(None)
    output = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_OFFBEAT], input=pickle.dumps(asked), cwd=tmp_path
    )
    for (graph, actions), results in zip(expected, pickle.loads(output), strict=True):
        for found in results:
            assert_same_actions(graph.labels_of(found).reshape(actions.shape), actions)


def test_the_vocabularies_are_in_the_file_and_no_file_is_overwritten(tmp_path):
    import onnx

    export_policy(policy_of("bc", "words"), "onnx", tmp_path / "p.onnx")
    [entry] = (
        each for each in onnx.load(tmp_path / "p.onnx").metadata_props if each.key == "offbeat"
    )
    metadata = json.loads(entry.value)
    assert metadata["obs"][1] == {"name": "road", "shape": [], "categories": ["dry", "wet"]}
    assert (metadata["actions"]["labels"], metadata["actions_are_positions"]) == (
        ["brake", "coast", "pass"],
        True,
    )
    with pytest.raises(InputError, match="never overwritten"):
        export_policy(policy_of("bc", "words"), "onnx", tmp_path / "p.onnx")


class Halve(torch.nn.Module):
    def forward(self, obs):
        return obs / 2


def test_an_embedding_module_is_inside_and_a_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    plain = policy_of("iql", "continuous")
    policy = Policy(plain.algorithm, plain.spec, plain.networks, plain.scalers, FrozenModule(Halve))
    export_policy(policy, "pt2", tmp_path / "good.pt2")
    found = torch.export.load(tmp_path / "good.pt2").module()(torch.ones(3, 4))
    assert_same_actions(found.numpy(), policy.act(np.ones((3, 4))))
    step = Policy.step
    monkeypatch.setattr(Policy, "step", lambda *a, **named: (step(*a, **named)[0] + 1e-3, {}))
    with pytest.raises(TrainingError, match="does not act as the policy does"):
        export_policy(policy, "pt2", tmp_path / "bad.pt2")
    assert [file.name for file in tmp_path.iterdir()] == ["good.pt2"]


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[onnx\]'"):
        export_policy(policy_of("bc", "words"), "onnx", tmp_path / "p.onnx")


def test_an_onnx_file_has_a_fixed_opset_and_named_axes(tmp_path):
    import onnx

    export_policy(policy_of("bc", "ids"), "onnx", tmp_path / "policy.onnx")
    model = onnx.load(tmp_path / "policy.onnx")
    values = *model.graph.input, *model.graph.output
    axes = {
        v.name: [d.dim_param for d in v.type.tensor_type.shape.dim if d.dim_param] for v in values
    }
    lists = dict.fromkeys(("mask", "candidates"), ["batch", "places"])  # noqa: RUF024
    assert axes == {"obs": ["batch"], **lists, "action": ["batch"]}
    assert [each.version for each in model.opset_import if not each.domain] == [18]
