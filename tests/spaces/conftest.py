import pytest

from tests.episodes.logs import run_tasks_here


@pytest.fixture(autouse=True)
def _without_ray(monkeypatch):
    run_tasks_here(monkeypatch)
