"""Both servers, as real processes on loopback."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from benchmarks.support.servers import Server, free_port
from offbeat import InputError, select
from offbeat.deployment.requests import Responder
from tests.policy.policies import assert_same_actions, policy_of
from tests.runtime.test_startup import is_loopback, listeners, watched  # noqa: F401
from tests.support import OFFBEAT, child_environment

CASES = [("iql", "discrete"), pytest.param("td3bc", "continuous", marks=pytest.mark.slow)]
ENGINES = {"discrete": "local", "continuous": "ray"}
OBS = np.random.default_rng(0).normal(size=(100, 4)).astype(np.float32)


@pytest.mark.parametrize(("name", "space"), CASES)
def test_serve_answers_refuses_stays_private_and_leaves_nothing(tmp_path, watched, name, space):  # noqa: F811
    (environment, caught), port, policy = watched, free_port(), policy_of(name, space)
    policy.save(tmp_path / "policy")
    command = [*OFFBEAT, "serve", tmp_path, "--port", port, "--max-bytes", 20_000]
    command += ["--engine", ENGINES[space]]
    with Server(command, port, "/health", environment) as server, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda obs: server.ask("/act", {"obs": obs})[1]["action"], OBS.tolist())
        assert_same_actions(list(answers), policy.act(OBS))
        assert_same_actions(
            server.ask("/act", {"obs": OBS[:7].tolist()})[1]["action"], policy.act(OBS[:7])
        )
        for path, body, status, cause in [
            ("/act", b"{", 400, "not JSON"),
            ("/act", {"obs": [1, 2]}, 400, "shape (4,)"),
            ("/act", b" " * 30_000, 413, "larger than 20,000 bytes"),
            ("/act", None, 405, "takes POST"),
            ("/other", None, 404, "POST /act"),
        ]:
            found, answer = server.ask(path, body)
            assert (found, cause in answer["error"]) == (status, True)
        family = server.family()
        assert [each for each in listeners(family) if not is_loopback(each.ip)] == []
        assert server.stop() == (143, [])
    assert (caught(), "Traceback" in server.output) == ([], False)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "space"), CASES)
def test_mlflow_models_serve_agrees(tmp_path, name, space):
    from mlflow import MlflowClient

    from offbeat.tracking.sinks.mlflow_model import log_policy

    client, port, policy = (
        MlflowClient(os.environ["MLFLOW_TRACKING_URI"]),
        free_port(),
        policy_of(name, space),
    )
    policy.save(tmp_path / "policy")
    run = client.create_run(client.create_experiment("models", str(tmp_path / "artifacts")))
    uri = log_policy(client, run, tmp_path / "policy", 0)
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "models",
        "serve",
        "-m",
        uri,
        "-p",
        port,
        "--env-manager",
        "local",
    ]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
    with Server(command, port, "/ping", child_environment(PATH=path)) as server:
        for rows in (1, 7):
            answer = server.ask("/invocations", {"inputs": OBS[:rows].tolist()})[1]
            assert_same_actions(answer["predictions"], policy.act(OBS[:rows]))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("[1]", 'the key "obs"'),
        ('{"obs": [1, 2, 3, NaN]}', "NaN or infinite"),
        ('{"obs": [1, 2, 3, 1e39]}', "NaN or infinite"),
        ('{"obs": [[1, 2, 3, 4], [1]]}', "cannot be read"),
        ('{"obs": null}', "shape"),
        ('{"obs": []}', "shape"),
        ('{"obs": [1, 2, 3, 4]}', 'needs "mask"'),
        ('{"obs": [1, 2, 3, 4], "mask": [0, 0, 0]}', "allows no action"),
        ('{"obs": [1, 2, 3, 4], "masks": [1, 1, 1]}', "Did you mean 'mask'"),
        ('{"obs": [1, 2, 3, 4], "mask": [1, 1, 1], "step": "one"}', "an integer"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(11),
)
def test_a_malformed_request_is_refused_before_it_joins_a_batch(body, cause):
    with pytest.raises(InputError, match=cause):
        Responder(policy_of("bc", "masked"), False, None).parse(body.encode())


def test_sampled_decisions_are_logged_so_that_the_next_round_can_be_evaluated(tmp_path):
    policy, file, random = (
        policy_of("bc", "words"),
        tmp_path / "decisions.jsonl",
        np.random.default_rng(0),
    )
    for weights in policy.networks["actor"].parameters():
        weights /= 3  # so that every action is common
    policy.save(tmp_path / "policy")
    responder = Responder(policy, True, file, seed=0)
    bodies = [
        {"obs": {"speed": random.normal(), "road": road, "at": [0, 1]}}
        for road in ["dry", "wet"] * 100
    ]
    answers = responder.answer([responder.parse(json.dumps(body).encode()) for body in bodies])
    rewards = pd.DataFrame(
        {"decision_id": a["decision_id"], "reward": float(a["action"] == "pass")} for a in answers
    )
    log = pd.read_json(file, lines=True, precise_float=True).merge(rewards)
    assert log["action"].nunique() == 3  # one that the log lacks would be bounded, not weighed
    outcome = select(
        tmp_path, log, sample=True, one_step=True, columns={"obs": "speed,road,at"}, fqe_updates=50
    )
    assert outcome["diagnostics"]["effective_sample_size"] == pytest.approx(200)
    assert outcome["estimates"]["is"]["value"] == pytest.approx(rewards["reward"].mean(), rel=1e-5)
