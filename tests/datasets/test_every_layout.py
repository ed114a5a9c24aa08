"""One known log reads the same in every layout, and from every container that can hold it."""

import pytest

from offbeat import Job
from offbeat.training.inputs import open_data
from tests.datasets.known_logs import ARRAY_LAYOUTS, LAYOUTS, draw
from tests.datasets.logs import inspected, transitions

SEEDS = 8


def cases():
    """Seed 0 fills the matrix, and each other seed takes every layout in one container, in turn.

    That turn is quick for seeds 0 and 1, which have continuous and discrete actions. The layouts
    of arrays have their own full matrix among the readers' tests, so they get only the turns.
    """
    for number, layout in enumerate(LAYOUTS + ARRAY_LAYOUTS):
        names, is_own = list(layout.containers), layout in LAYOUTS
        for seed in range(SEEDS):
            in_turn = names[(number + 5 * seed) % len(names)]
            for name in names if is_own and not seed else [in_turn]:
                marks = [] if is_own and seed < 2 and name == in_turn else [pytest.mark.slow]
                label = f"{layout.name} in {name}-{seed}"
                yield pytest.param(layout, name, seed, marks=marks, id=label)


def expected(episodes, layout):
    """The transitions and the counts, from the documented rules alone."""
    found, finals = [], 0
    for episode in episodes:
        obs, actions, rewards = (
            a.tolist() for a in (episode.obs, episode.actions, episode.rewards)
        )
        own = [(obs[t], actions[t], rewards[t], obs[t + 1], False) for t in range(len(actions))]
        if episode.terminated:
            own[-1] = (obs[-2], actions[-1], rewards[-1], None, True)
        elif not layout.has_final:
            own.pop()
            finals += 1
        found += own
        finals += layout.has_final_row
    dropped = layout.dropped(episodes)
    return sorted(found, key=lambda transition: transition[0]), {
        "rows": len(found) + finals + dropped,
        "transitions": len(found),
        "final_observations": finals,
        "dropped": dropped,
        "episodes": len(episodes),
        "terminated_episodes": sum(episode.terminated for episode in episodes),
        "return_mean": pytest.approx(
            sum(sum(e.rewards.tolist()) for e in episodes) / len(episodes)
        ),
        "warnings": layout.warnings,
    }


@pytest.mark.parametrize(("layout", "container", "seed"), list(cases()))
def test_a_known_log_comes_back_and_so_does_its_saved_job(tmp_path, layout, container, seed):
    episodes, folder, saved = draw(seed, layout), tmp_path / "export", tmp_path / "job.yaml"
    folder.mkdir()
    content = layout.arrange(episodes)
    source = layout.containers[container](content, folder)
    flags = layout.flags(content) if callable(layout.flags) else layout.flags

    facts = inspected(source, *flags.split(), "--save", saved)
    facts["dropped"] = sum(facts["dropped"].values())
    facts["warnings"] = tuple(warning.partition(". ")[0] for warning in facts["warnings"])
    true_transitions, counts = expected(episodes, layout)
    assert {name: facts[name] for name in counts} == counts

    data = open_data(Job.from_yaml(saved, {"algo": "bc"}))
    assert data.digest == facts["digest"]
    assert transitions(data.members[0].store) == true_transitions
