"""A real tracking server that goes away."""

import os
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from click.testing import CliRunner

from benchmarks.support.servers import Server, free_port
from offbeat import Callback, Trainer, load_policy
from offbeat.cli.main import cli
from offbeat.tracking.run_files import RunFiles
from offbeat.tracking.tracker import PRIVATE
from tests.runtime.test_startup import is_loopback, listeners, watched  # noqa: F401
from tests.support import OFFBEAT


def tracking_server(folder, port):
    store = (
        "--backend-store-uri",
        f"sqlite:///{folder}/server.db",
        "--artifacts-destination",
        folder / "artifacts",
    )
    command = [sys.executable, "-m", "mlflow", "server", "--workers", 1, "--port", port, *store]
    return Server(command, port, "/health", os.environ | PRIVATE)


def steps(uri, run_id, key="actor_loss"):
    from mlflow import MlflowClient

    return sorted(point.step for point in MlflowClient(uri).get_metric_history(run_id, key))


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.mark.slow
def test_a_server_that_is_stopped_and_restarted_gets_every_point_once(make_job, tmp_path, caplog):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    job = make_job(mlflow={"tracking_uri": uri, "register_as": "pilot"})
    with Trainer(job) as trainer:
        with tracking_server(tmp_path, port):
            trainer.train()
            until(lambda: (run := trainer.folder.link().run_id) and steps(uri, run) == [10])
        trainer.train()
        trainer.log_scalar("by hand", 1.5, step=7)
        trainer.train()
        with tracking_server(tmp_path, port):
            run_id = trainer.folder.link().run_id
            until(lambda: steps(uri, run_id) == [10, 20, 30])
            result = trainer.fit()
            assert (steps(uri, run_id), steps(uri, run_id, "by hand")) == ([10, 20, 30, 40], [7])
            from mlflow import MlflowClient

            assert MlflowClient(uri).get_run(result["mlflow_run_id"]).info.status == "FINISHED"
            assert MlflowClient(uri, uri).get_model_version("pilot", "1").run_id == run_id
    assert "misses" not in caplog.text


@pytest.mark.slow
def test_a_silent_server_stalls_nothing_and_the_run_can_be_sent_later(make_job, tmp_path, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        job = make_job(mlflow={"tracking_uri": uri, "flush_seconds": 1})
        assert Trainer(job).fit()["status"] == "finished"
    assert f"(no answer in time). `offbeat sync {job.out}`" in caplog.text
    later = f"sqlite:///{tmp_path / 'later.db'}"
    for _ in "ab":
        CliRunner().invoke(
            cli, ["sync", str(job.out), "--tracking-uri", later], catch_exceptions=False
        )
    from mlflow import MlflowClient

    client = MlflowClient(later)
    [run] = client.search_runs([client.get_experiment_by_name("offbeat").experiment_id])
    assert (run.info.status, steps(later, run.info.run_id)) == ("FINISHED", [10, 20, 30, 40])
    assert (len(run.outputs.model_outputs), len(run.inputs.dataset_inputs)) == (1, 1)
    assert RunFiles(job.out).result()["mlflow_run_id"] == run.info.run_id


@pytest.mark.slow
def test_a_job_that_fails_is_marked_failed(make_job):
    class Fails(Callback):
        def after_updates(self, trainer, result):
            raise ZeroDivisionError

    job = make_job(mlflow={})
    with pytest.raises(ZeroDivisionError):
        Trainer(job, [Fails()]).fit()
    from mlflow import MlflowClient

    link = RunFiles(job.out).link()
    assert MlflowClient(link.tracking_uri).get_run(link.run_id).info.status == "FAILED"
    assert (job.out / "checkpoints" / "update-000000010").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--tensorboard",)])
def test_the_pages_are_on_loopback_and_end_with_the_command(make_job, watched, flags):  # noqa: F811
    job, port, (environment, caught) = make_job(mlflow={"enabled": not flags}), free_port(), watched
    Trainer(job).fit()
    with Server(
        [*OFFBEAT, "ui", job.out, "--port", port, *flags], port, "/", environment
    ) as server:
        until(lambda: "Open http" in server.output)
        assert [is_loopback(each.ip) for each in listeners(server.family())] == [True]
        assert server.stop() == (143, [])
    assert caught() == []


@contextmanager
def proxy_to(port, refusal):
    """`refusal` gives a request's path the status to refuse it with, or None to pass it on."""

    class Proxy(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content = refusal(self.path), b"<html>Refused</html>"
            if not status:
                with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    status, content = (response := server.getresponse()).status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


@pytest.mark.slow
def test_a_busy_server_without_logged_models_still_gets_the_run_and_its_model(
    make_job, tmp_path, caplog, monkeypatch
):
    asked = Counter()

    def refusal(path):
        asked[path] += 1
        return 404 if "logged-models" in path else {1: 503, 3: 429}.get(asked[path])

    with tracking_server(tmp_path, port := free_port()), proxy_to(port, refusal) as uri:
        result = Trainer(job := make_job(mlflow={"tracking_uri": uri, "register_as": "old"})).fit()
        assert "misses" not in caplog.text
        assert result["mlflow_model_uri"].startswith("runs:/")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        found, expected = (load_policy(each).act([1, 2, 3]) for each in ("models:/old/1", job.out))
        assert found.tolist() == expected.tolist()


@pytest.mark.slow
def test_any_tag_stays_text(make_job):
    tags = ["a\rb", "c\nd", 'e\t"f"', "g\x00\x1c\u2028h"]
    with Trainer(job := make_job(mlflow={}, updates=10)) as trainer:
        for value, tag in enumerate(tags):
            trainer.log_scalar(tag, value)
        trainer.train()
    files = RunFiles(job.out)
    assert [row[tag] for row, tag in zip(files.scalars(), tags, strict=True)] == [0, 1, 2, 3]
    assert steps(files.link().tracking_uri, files.link().run_id, "a_b") == [0]
