"""Logs and prepared stores in S3, against moto's server on loopback."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from types import SimpleNamespace

import pyarrow.fs as pafs
import pytest

from offbeat import InputError, Job, Trainer
from offbeat.datasets.readers import filesystems
from offbeat.datasets.storage.places import Place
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
from tests.support import child_environment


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


@pytest.fixture(scope="module")
def endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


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
    assert objects(bucket) == ["_manifest.json", "shard-00000.parquet"]
    assert len(transitions(prepared({"obs": [1.0, 2.0], "action": [0, 1]}))) == 1


def test_convert_records_no_credentials(tmp_path, bucket, endpoint, monkeypatch):
    upload(write_csv(tmp_path / "log.csv"), f"{bucket}/log.csv")
    signed = bucket.replace("://", "://dummy-key:dummy-secret@")
    query = f"?endpoint_override={endpoint}&region=us-east-1"
    shown = run("convert", f"{signed}/log.csv{query}", f"{signed}/store{query}")
    assert objects(bucket) == ["_manifest.json", "log.csv", "shard-00000.parquet"]
    assert len(transitions(prepared(f"{bucket}/store"))) == 5
    assert "dummy" not in shown + Place.parse(f"{bucket}/store/_manifest.json").read().decode()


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
    assert objects(f"{bucket}/cache") == ["_manifest.json", "shard-00000.parquet"]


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
