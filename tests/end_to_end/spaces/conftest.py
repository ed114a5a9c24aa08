import pytest

from tests.datasets.episode_logs import run_tasks_here


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    run_tasks_here(monkeypatch)
