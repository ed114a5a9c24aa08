"""The embedded server under bad requests, a full disk and a moving alias."""

import json
import logging
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from random import Random

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.registry import registered
from benchmarks.support.servers import Server, ask, free_port
from offbeat import InputError
from offbeat.core.spaces import Discrete, Field, ObservationSpace
from offbeat.core.spec import DataSpec
from offbeat.deployment import service, serving
from offbeat.deployment.requests import Responder
from offbeat.deployment.shortcut import QuickActor, QuickReader
from offbeat.runtime.local_cluster import LocalCluster
from offbeat.runtime.startup import stop_ray
from tests.policy.policies import SHIPPING_SPECS, policy_of
from tests.runtime.test_startup import is_loopback, listeners
from tests.support import OFFBEAT, child_environment

GOOD = {"obs": [0.1, 0.2, 0.3, 0.4]}


@contextmanager
def connected(policy, **options):
    with serving.serving(policy, port=0, **options) as address:
        port = int(address.rpartition(":")[2])
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            yield connection


def figures(text):
    samples = (s for each in text_string_to_metric_families(text.decode()) for s in each.samples)
    found = {}
    for name, labels, value, *_ in samples:
        key = name, *(v for label, v in labels.items() if label != "replica")
        found[key] = found.get(key, 0) + value
    return found


@pytest.mark.parametrize("sample", [True, False])
@pytest.mark.parametrize("space", ["discrete", "continuous"])
def test_a_huge_number_fails_its_own_request_alone(space, sample):
    responder = Responder(policy_of("bc", space), sample, None)
    bodies = GOOD, {"obs": [3e38, -3e38, 3e38, 0]}, GOOD
    answers = responder.answer([responder.parse(json.dumps(each).encode()) for each in bodies])
    assert ["too large" in each.get("error", "") for each in answers] == [False, True, False]


@pytest.mark.parametrize("others", [3, 200_000])
def test_a_long_text_gets_a_short_answer(others):
    body = json.dumps({"obs": ["x" * 5_000_000, *[0] * others]}).encode()
    with pytest.raises(InputError, match="text of 5,000,000 characters") as caught:
        Responder(policy_of("bc", "discrete"), False, None).parse(body)
    assert len(str(caught.value)) < 200


def test_half_sent_bodies_hold_up_nobody_and_are_given_up(monkeypatch):
    monkeypatch.setattr(service, "READ_SECONDS", 1)
    with connected(policy_of("bc", "discrete")) as connection, ExitStack() as stack:
        address = "127.0.0.1", connection.port
        slow = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(300)]
        for each in slow:
            each.sendall(b"POST /act HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
        assert (ask(connection, "/act", GOOD)[0], ask(connection, "/health")[0]) == (200, 200)
        assert {each.recv(12) for each in slow} == {b"HTTP/1.1 408"}


def test_a_token_guards_all_but_health_and_the_metrics_count():
    def status(path, body=None, **headers):
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return (response := connection.getresponse()).status, response.read()

    with connected(policy_of("bc", "discrete"), token="sesame") as connection:
        wrong = [{}, {"Authorization": "Bearer sesam"}, {"Authorization": "Basic sesame"}]
        assert [status("/act", GOOD, **each)[0] for each in wrong] == [401] * 3
        assert (status("/health")[0], status("/metrics")[0]) == (200, 401)
        right = {"Authorization": "Bearer sesame"}
        for body in (GOOD, {"obs": [GOOD["obs"]] * 5}, {"obs": 1}):
            status("/act", body, **right)
        found = figures(status("/metrics", **right)[1])
    assert [found["offbeat_requests_total", code] for code in ("200", "400", "401")] == [2, 1, 4]
    assert found["offbeat_decisions_total",] == found["offbeat_request_seconds_count",] - 1 == 6
    with pytest.raises(InputError, match="token is empty"), connected(None, token=" "):
        pass


@pytest.mark.parametrize(
    ("host", "token", "warns"),
    [("192.0.2.1", None, True), ("192.0.2.1", "t", False), ("127.0.0.1", None, False)],
)
def test_listening_beyond_loopback_without_a_token_warns(monkeypatch, caplog, host, token, warns):
    class Posing(socket.socket):
        """It is on loopback all the same."""

        def getsockname(self):
            return host, super().getsockname()[1]

    on_loopback = socket.create_server(("127.0.0.1", 0)).detach()
    monkeypatch.setattr(serving, "_listener", lambda *_: Posing(fileno=on_loopback))
    with caplog.at_level(logging.WARNING), connected(policy_of("bc", "discrete"), token=token):
        assert ("Anyone who can reach" in caplog.text) == warns


def test_a_full_disk_gives_503_and_leaves_whole_lines(tmp_path):
    policy_of("bc", "discrete").save(tmp_path / "policy")
    (log := tmp_path / "decisions.jsonl").write_text(
        '{"decision_id": "whole"}\n{"decision_id": "to'
    )
    command = [*OFFBEAT, "serve", tmp_path, "--port", port := free_port(), "--log", log]
    with Server(command, port, "/health", child_environment()) as server:
        server.process.rlimit(resource.RLIMIT_FSIZE, (3000, -1))
        answers = [server.ask("/act", GOOD) for _ in range(20)]
        assert (answers[0][0], answers[-1][0], server.ask("/health")[0]) == (200, 503, 503)
        server.process.rlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert server.ask("/health") == (200, {"status": "ok"})
        answers.append(server.ask("/act", GOOD))
    given = [answer["decision_id"] for status, answer in answers if status == 200]
    logged = [json.loads(line)["decision_id"] for line in log.read_text().splitlines()]
    assert logged == ["whole", *given]


@pytest.mark.parametrize(
    "where",
    ["embedded", *(pytest.param(each, marks=pytest.mark.slow) for each in ("ray", "cluster"))],
)
def test_it_takes_each_new_champion_and_drops_no_request(tmp_path, where):
    policies = [policy_of(name, "continuous") for name in ("bc", "td3bc")]
    (client, _), port, log = (
        registered(tmp_path, "m", policies),
        free_port(),
        tmp_path / "log.jsonl",
    )
    command = [
        *OFFBEAT,
        "serve",
        "models:/m@champion",
        "--port",
        port,
        "--poll",
        0.05,
        "--log",
        log,
    ]
    command += ["--replicas", 2] * (where != "embedded")
    ended, environment = threading.Event(), child_environment()

    def asking():
        with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            return [ask(connection, "/act", GOOD) for _ in iter(lambda: ended.wait(0.005), True)]

    with ExitStack() as stack:
        if where == "cluster":
            stop_ray()  # a process has one token
            cluster = stack.enter_context(LocalCluster(num_cpus=1))
            command += ["--address", cluster.address]
            environment |= cluster.environment
        server = stack.enter_context(Server(command, port, "/health", environment))
        clients = [stack.enter_context(ThreadPoolExecutor()).submit(asking) for _ in range(3)]
        stack.callback(ended.set)
        for version in "212":
            client.set_registered_model_alias("m", "champion", version)
            server.wait_for_version(version)
        client.delete_registered_model_alias("m", "champion")
        while not figures(server.ask("/metrics")[1] + b"\n")["offbeat_model_stale",]:
            time.sleep(0.1)
        ended.set()
        answers = [each for own in clients for each in own.result()]
        time.sleep(1.5 * (where != "embedded"))  # until every replica has reported
        assert figures(server.ask("/metrics")[1] + b"\n")["offbeat_decisions_total",] == len(
            answers
        )
        processes = server.family() + (cluster.processes() if where == "cluster" else [])
        assert all(is_loopback(each.ip) for each in listeners(processes))
        assert server.stop() == (143, [])
    assert {status for status, _ in answers} == {200}
    assert "Still serving version 2" in server.output
    lines = {row["decision_id"]: row for row in map(json.loads, log.read_text().splitlines())}
    assert {row["model_version"] for row in lines.values()} == {"1", "2"}
    expected = {str(at): policy.act(GOOD["obs"]) for at, policy in enumerate(policies, 1)}
    for _, answer in answers:
        version = lines[answer["decision_id"]]["model_version"]
        np.testing.assert_allclose(answer["action"], expected[version], atol=1e-5)


@pytest.mark.filterwarnings("ignore:road was never")
@pytest.mark.parametrize(
    ("name", "space"),
    [
        *((name, "continuous") for name in ("iql", "cql", "td3bc")),
        *((name, "scalars") for name in ("bc", "cql", "bcq")),
        ("iql", "discrete"),
    ],
)
def test_the_shortcut_answers_and_refuses_as_the_general_way_does(monkeypatch, name, space):
    fields = Field("speed"), Field("road", categories=("dry", "wet", "1"))
    monkeypatch.setitem(
        SHIPPING_SPECS, "scalars", DataSpec(ObservationSpace(fields), Discrete((0.5, 2.0)))
    )
    quick = Responder(policy := policy_of(name, space), False, None)
    assert bool(QuickActor.of(policy)) == (name != "bcq")
    monkeypatch.setattr(QuickReader, "of", lambda policy: None)
    general, answered = Responder(policy, False, None), 0

    def outcome(responder, obs):
        try:
            return responder.answer([responder.parse(json.dumps({"obs": obs}).encode())])[0]
        except InputError as error:
            return {"error": str(error)}

    random, odd = Random(0), [None, "2", True, 7, 3e38, 1e39, 10**400, float("nan"), [1], {}]
    for _ in range(200):
        numbers = [
            random.choice(odd) if random.random() < 0.1 else random.gauss() for _ in range(4)
        ]
        road = random.choice(["dry", "wet", " wet", "icy", 1, None, []])
        obs = {"speed": numbers[0], "road": road} if space == "scalars" else numbers
        expected = {key: pytest.approx(v, abs=1e-5) for key, v in outcome(general, obs).items()}
        assert outcome(quick, obs) == expected
        answered += "action" in expected
    assert 100 < answered < 200
