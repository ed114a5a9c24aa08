import pytest

from tests.datasets import containers
from tests.datasets.containers import (
    CONTAINERS,
    LAYOUTS,
    OPTIONS,
    can_hold,
    known_episodes,
    true_transitions,
)
from tests.datasets.logs import prepared, transitions
from tests.datasets.readers.binary_files import shrink


def pairs():
    """Quick are each layout in one container, and each container with one layout."""
    for seed, layout in enumerate(LAYOUTS):
        for container in filter(lambda name: can_hold(name, layout), CONTAINERS):
            is_quick = container == "pickle" or layout == "Stable-Baselines3, wrapped"
            marks = [] if is_quick else [pytest.mark.slow]
            yield pytest.param(layout, container, seed, marks=marks, id=f"{layout} in {container}")


def assert_holds(store, episodes):
    assert transitions(store) == true_transitions(episodes)
    assert store.manifest.accounting.episodes == len(episodes)
    assert not store.manifest.warnings


@pytest.mark.parametrize(("layout", "container", "seed"), list(pairs()))
def test_a_known_log_comes_back(tmp_path, monkeypatch, layout, container, seed):
    episodes = known_episodes(seed)
    source = CONTAINERS[container](LAYOUTS[layout](episodes), tmp_path)
    shrink(monkeypatch, table_bytes=400, part_bytes=1000)
    assert_holds(prepared(source, **OPTIONS.get(layout, {})), episodes)


def test_a_known_log_comes_back_from_the_containers_of_rows(tmp_path):
    episodes = known_episodes()
    assert_holds(prepared(containers.write_rlds(episodes, tmp_path)), episodes)
    steps = containers.write_examples(tmp_path / "steps", containers.step_dicts(episodes))
    assert_holds(prepared(steps), episodes)
    book = containers.write_xlsx(tmp_path / "log.xlsx", log=containers.sheet_rows(episodes))
    assert_holds(prepared(book), episodes)
