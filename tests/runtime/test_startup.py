"""Nothing leaves the machine, and nothing is left behind."""

import http.server
import ipaddress
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from benchmarks.support.harness import RunningJob
from tests.support import ROOT, child_environment, random_log, write_log

# Loaded by every Python process of a job. It notes and refuses anything aimed off the machine.
GUARD = """
import os, sys

def guard(event, arguments):
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    if host and str(host) not in ("127.0.0.1", "::1", "localhost", os.uname().nodename):
        with open(os.environ["GUARD_LOG"], "a") as log:
            log.write(f"{sys.argv[0]} {event} {host}\\n")
        raise OSError("refused by the test")

sys.addaudithook(guard)
open(os.path.join(os.environ["GUARD_FOLDER"], str(os.getpid())), "w").close()
"""


@pytest.fixture
def watched(tmp_path):
    """An ordinary user's environment, in which requests end at a loopback proxy or the guard."""
    requests = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def parse_request(self):
            requests.append(self.raw_requestline.decode())
            return False

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for folder in ("home", "guard", "guarded"):
        (tmp_path / folder).mkdir()
    (tmp_path / "guard" / "sitecustomize.py").write_text(GUARD)
    (tmp_path / "guard.log").touch()
    # MLflow sends nothing from under pytest or CI, which would make this test pass by itself.
    unset = ("RAY_", "MLFLOW_", "PYTEST_", "GITHUB_", "GITLAB_", "CI", "DO_NOT_TRACK", "GLOO_")
    environment = {name: v for name, v in os.environ.items() if not name.startswith(unset)}
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        environment[name] = f"http://127.0.0.1:{server.server_port}"
    environment |= {
        "no_proxy": "",
        "NO_PROXY": "",
        "HOME": str(tmp_path / "home"),
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "guard"), str(ROOT)]),
        "GUARD_LOG": str(tmp_path / "guard.log"),
        "GUARD_FOLDER": str(tmp_path / "guarded"),
    }
    yield environment, lambda: requests + (tmp_path / "guard.log").read_text().splitlines()
    server.shutdown()
    server.server_close()


def listeners(processes):
    found = set()
    for process in processes:
        with suppress(psutil.Error):
            found |= {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return found


def is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


def test_the_watch_itself_catches_requests(watched):
    environment, caught = watched
    script = """
import contextlib, socket, sys, urllib.request
with contextlib.suppress(OSError):
    urllib.request.urlopen("http://127.0.0.1:1/through-the-proxy")
with contextlib.suppress(OSError):
    sys.audit("socket.getaddrinfo", "example.invalid", 80)
"""
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    proxied, direct = caught()
    assert "through-the-proxy" in proxied
    assert direct.endswith("example.invalid")


def test_a_job_listens_on_loopback_asks_nobody_and_leaves_no_process(
    tmp_path, watched, monkeypatch
):
    environment, caught = watched
    log = write_log(tmp_path / "log.parquet", **random_log([20] * 5))
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    arguments = (
        log,
        "--algo",
        "bc",
        "--updates",
        300,
        "--updates-per-iteration",
        100,
        "--learners",
        2,
    )
    with RunningJob(*arguments, out=tmp_path / "run", env=environment) as job:
        addresses = set()

        def ended():
            addresses.update(listeners([job.process, *job.descendants()]))
            return job.process.poll() is not None

        job.wait_until(ended, pause=0.3)
        assert job.process.returncode == 0, job.output
        assert job.leftovers() == []
    assert len(addresses) >= 6
    assert [address for address in addresses if not is_loopback(address.ip)] == []
    assert len(list((tmp_path / "guarded").iterdir())) >= 6
    assert caught() == []
    assert job.result["mlflow_tracking_uri"] == f"sqlite:///{tmp_path / 'mlflow.db'}"
    assert job.result["mlflow_run_id"]
    assert not (tmp_path / "home" / ".ray").exists()
    labels = {line.split()[0] for line in job.output.splitlines()}
    assert labels <= {
        *("Data", "Columns", "Rows", "Episodes", "Observations", "Actions", "Engine", "Warning:"),
        *("update", "Trained", "Run", "Report", "MLflow"),
    }


def test_ray_imported_earlier_is_private_too_and_workers_see_the_real_home(tmp_path, watched):
    environment, caught = watched
    script = """
import json, os, signal, psutil, ray
from offbeat.runtime.startup import start_ray
start_ray()
seen = ray.get(ray.remote(lambda: [os.path.expanduser("~"), os.environ["AWS_PROFILE"]]).remote())
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
ips = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
print(json.dumps([seen, sorted(ips), signal.getsignal(signal.SIGTERM) is signal.SIG_DFL]))
"""
    run = subprocess.run(
        [sys.executable, "-c", script],
        env=environment | {"AWS_PROFILE": "mine"},
        capture_output=True,
    )
    assert run.stderr == b""
    seen, addresses, handler_kept = json.loads(run.stdout)
    assert seen == [str(tmp_path / "home"), "mine"]
    assert addresses
    assert all(map(is_loopback, addresses))
    assert handler_kept
    assert caught() == []


def test_importing_offbeat_and_its_command_loads_nothing_heavy():
    heavy = {"torch", "ray", "mlflow", "numpy"}
    script = f"import sys, offbeat.cli.main; print({heavy} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert output == b"set()\n"
