import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from offbeat.runtime.startup import start_ray
from tests.training.jobs import log, make_job  # noqa: F401

# Two processes run the tests, and torch's idle threads would spin on each other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

PUBLIC_DATA = Path(os.environ.get("OFFBEAT_DATA") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test gets its own cache and MLflow store, and never joins the user's Ray."""
    monkeypatch.setenv("OFFBEAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(autouse=True)
def _seeded():
    """Torch's own generator starts anywhere, which would make a tolerance fail now and then."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def ray_running():
    """A private Ray, which is left running for the next test that needs one."""
    start_ray("local")


@pytest.fixture
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public data sets are absent: point OFFBEAT_DATA at them")
    return PUBLIC_DATA.absolute()
