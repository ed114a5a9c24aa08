"""Logs and prepared stores in S3, against moto's server on loopback."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from types import SimpleNamespace

import pyarrow.fs as pafs
import pytest

from offbeat import InputError, Job, Trainer
from offbeat.datasets.readers import filesystems
from offbeat.datasets.storage import retrying
from offbeat.datasets.storage.places import Place
from offbeat.datasets.storage.sources import list_files
from tests.datasets.episode_logs import small_pieces
from tests.datasets.logs import (
    ROWS,
    inspected,
    prepared,
    refusal,
    run,
    transitions,
    with_cell,
    write_csv,
)
from tests.support import child_environment, random_log, write_log


@pytest.fixture(autouse=True)
def _no_real_aws(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ACCESS_KEY_ID": "dummy-key",
        "SECRET_ACCESS_KEY": "dummy-secret",
        "REGION": "us-east-1",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "absent"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)


class Weather:
    """Makes the server slow, and has it refuse the requests that `refuses` picks."""

    def __init__(self):
        self.delay, self.refuses = 0, lambda method, path: False
        self.waiting, self.most_waiting = [], Counter()

    def __call__(self, app, environ, respond):
        method = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else environ["REQUEST_METHOD"]
        self.waiting.append(method)
        self.most_waiting |= Counter(list(self.waiting))
        time.sleep(self.delay)
        self.waiting.remove(method)
        if not self.refuses(method, environ["PATH_INFO"]):
            return app(environ, respond)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Reduce your rate.</Message></Error>"]


@pytest.fixture(scope="module")
def server():
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    app = DomainDispatcherApplication(create_backend_app)
    started = make_server("127.0.0.1", 0, lambda *call: started.weather(app, *call), threaded=True)
    threading.Thread(target=started.serve_forever, daemon=True).start()
    yield started
    started.shutdown()


@pytest.fixture
def endpoint(server):
    server.weather = Weather()
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    name = uuid.uuid4().hex
    pafs.S3FileSystem(
        endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
    ).create_dir(name)
    return f"s3://{name}"


def upload(path, uri):
    Place.parse(uri).write(path.read_bytes())


def objects(uri):
    return sorted(info.base_name for info in Place.parse(uri).children(True) if info.is_file)


def test_a_job_resumes_from_checkpoints_in_a_bucket(tmp_path, bucket):
    def job(out, **settings):
        data, algo = write_csv(tmp_path / "log.csv"), {"name": "bc", "hidden": [4]}
        quiet = {"mlflow": {"enabled": False}, "dataset_num_iters_per_learner": 2}
        return Job(data=data, algo=algo, updates=10, out=tmp_path / out, **quiet, **settings)

    stored = {"resume": True, "checkpoint": {"folder": f"{bucket}/checkpoints", "keep": 1}}
    first = Trainer(job("lost", **stored))
    first.train()
    first.close(KeyboardInterrupt())
    with pytest.raises(InputError, match="checkpoints of another run"):
        Trainer(job("elsewhere", **stored)).setup()
    shutil.rmtree(tmp_path / "lost")
    with Trainer(job("elsewhere", **stored)) as second:
        assert second.updates == 2
        assert second.fit()["weights_sha256"] == Trainer(job("whole")).fit()["weights_sha256"]
    assert objects(f"{bucket}/checkpoints").count("state.json") == 1


def test_input(tmp_path, bucket):
    upload(write_csv(tmp_path / "1.csv", ROWS[:2]), f"{bucket}/log/1.csv")
    upload(write_csv(tmp_path / "2.csv", ROWS[2:]), f"{bucket}/log/2.csv")
    expected = transitions(prepared(write_csv(tmp_path / "whole.csv")))
    assert transitions(prepared(f"{bucket}/log")) == expected
    assert transitions(prepared(f"{bucket}/log/*.csv")) == expected
    assert f"{bucket}/absent: no such file" in refusal(f"{bucket}/absent")

    upload(write_csv(tmp_path / "1.csv", with_cell(0, "reward", "9.5")[:2]), f"{bucket}/log/1.csv")
    assert inspected(f"{bucket}/log")["return_mean"] == 7.0


def test_the_cache(tmp_path, bucket, monkeypatch):
    path = write_csv(tmp_path / "log.csv")
    expected = transitions(prepared(path))
    monkeypatch.setenv("OFFBEAT_CACHE", f"{bucket}/cache")
    store = prepared(path)
    assert store.place.name.startswith(f"{bucket}/cache/")
    assert transitions(store) == transitions(prepared(path)) == expected
    assert objects(bucket) == ["_manifest.json", "_used", "shard-00000.parquet"]
    assert len(transitions(prepared({"obs": [1.0, 2.0], "action": [0, 1]}))) == 1


def test_convert_records_no_credentials(tmp_path, bucket, endpoint, monkeypatch):
    upload(write_csv(tmp_path / "log.csv"), f"{bucket}/log.csv")
    signed = bucket.replace("://", "://dummy-key:dummy-secret@")
    query = f"?endpoint_override={endpoint}&region=us-east-1"
    shown = run("convert", f"{signed}/log.csv{query}", f"{signed}/store{query}")
    assert objects(bucket) == ["_manifest.json", "log.csv", "shard-00000.parquet"]
    assert len(transitions(prepared(f"{bucket}/store"))) == 5
    assert "dummy" not in shown + Place.parse(f"{bucket}/store/_manifest.json").read().decode()


@pytest.mark.slow
def test_many_files_and_shards_are_asked_for_side_by_side(tmp_path, bucket, server, monkeypatch):
    for number in range(6):
        columns = random_log([10], seed=number) | {"episode_id": [number] * 10}
        upload(write_log(tmp_path / "part.parquet", **columns), f"{bucket}/log/{number}.parquet")
    server.weather.delay = 0.1
    list_files([f"{bucket}/log"]).identity()
    assert server.weather.most_waiting["HEAD"] > 2
    server.weather.delay = 0.01
    monkeypatch.setenv("OFFBEAT_CACHE", f"{bucket}/cache")
    with small_pieces(10):
        assert len(prepared(write_log(tmp_path / "log.parquet", **random_log([10] * 6))).shards) > 3
    assert server.weather.most_waiting["COPY"] > 2


def test_a_job_outlasts_a_store_that_often_refuses(tmp_path, bucket, server, monkeypatch, make_job):
    """Arrow gives up at once here, as it does in an outage that lasts some seconds."""
    hasty = pafs.S3FileSystem(
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
        region="us-east-1",
        retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
    found = SimpleNamespace(from_uri=lambda uri: (hasty, uri[5:].partition("?")[0]))
    monkeypatch.setattr(filesystems, "pafs", SimpleNamespace(**vars(pafs) | {"FileSystem": found}))
    monkeypatch.setattr(retrying, "PAUSES", [0.01] * 6)
    expected, asked = Trainer(make_job("calm", window_rows=48)).fit(), Counter()

    def refuses(method, path):
        asked[method, path] += 1
        is_scratch = "/scratch/" in path and method != "GET"  # written as it is made, and just once
        return not is_scratch and path.count("/") > 2 and asked[method, path] == 1

    server.weather.refuses = refuses
    monkeypatch.setenv("OFFBEAT_CACHE", f"{bucket}/cache")
    result = Trainer(make_job(window_rows=48, checkpoint__folder=f"{bucket}/saved")).fit()
    assert (result["weights_sha256"], result["restarts"]) == (expected["weights_sha256"], 0)

    server.weather.refuses = lambda method, path: True
    with pytest.raises(OSError, match="AWS Error"):
        Place.parse(f"{bucket}/absent.json").read()


ON_RAY_AT_ANY_SIZE = """
from offbeat.cli.main import main
from offbeat.runtime import engines
engines.IN_PROCESS_BYTES = 0
main()
"""


@pytest.mark.slow
def test_ray_workers_prepare_from_and_into_s3(tmp_path, bucket):
    """In a process of its own, so that its workers inherit the dummy settings."""
    upload(write_csv(tmp_path / "log.csv"), f"{bucket}/log.csv")
    flags = "--engine ray --algo bc --updates 3 --out run --set mlflow.enabled=false --json"
    process = subprocess.run(
        [sys.executable, "-c", ON_RAY_AT_ANY_SIZE, "train", f"{bucket}/log.csv", *flags.split()],
        cwd=tmp_path,
        env=child_environment(OFFBEAT_CACHE=f"{bucket}/cache"),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["logged_return_mean"] == 3.0
    assert objects(f"{bucket}/cache") == ["_manifest.json", "_used", "shard-00000.parquet"]


@pytest.mark.parametrize(
    ("uri", "variable"),
    [("s3://logs/a", "AWS_ENDPOINT_URL"), ("s3://logs/a?endpoint_override=127.0.0.1", "UNUSED")],
)
def test_a_given_endpoint_and_keys_rule_out_lookups(monkeypatch, uri, variable):
    """Arrow's client is replaced, so nothing is sent even if the guard is gone."""
    seen = []

    def from_uri(text):
        seen.append((text, os.environ.get("AWS_EC2_METADATA_DISABLED")))
        return None, "logs/a"

    stand_in = SimpleNamespace(FileSystem=SimpleNamespace(from_uri=from_uri))
    monkeypatch.setattr(filesystems, "pafs", stand_in)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    monkeypatch.setenv(variable, "127.0.0.1")
    Place.parse(uri)
    assert seen == [("s3://logs/a?endpoint_override=127.0.0.1", "true")]
