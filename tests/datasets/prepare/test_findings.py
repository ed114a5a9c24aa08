"""Checks of how a log was read: what they settle, what they warn of, and what they leave alone."""

import numpy as np
import pyarrow as pa
import pytest

from offbeat import OfflineData
from offbeat.evaluation.evidence import Evidence
from tests.datasets.episode_logs import small_pieces
from tests.datasets.logs import prepared, transitions, warnings_of, write_csv, write_parquet


def walks(seed, count=6, sparse=False, discrete=False):
    """Episodes as lists of steps. Every other one terminates."""
    random, episodes = np.random.default_rng(seed), []
    for number in range(count):
        obs, length, steps = random.normal(size=3).round(3), int(random.integers(8, 20)), []
        for step in range(length):
            later, is_last = (obs + random.normal(0, 0.05, 3)).round(3), step == length - 1
            steps.append(
                {
                    "obs": obs.tolist(),
                    "action": int(random.integers(3)) if discrete else random.uniform(0.1, 1),
                    "reward": float(is_last) if sparse else random.uniform(0.5, 2),
                    "next_obs": later.tolist(),
                    "terminated": is_last and number % 2 == 0,
                    "truncated": is_last and number % 2 == 1,
                }
            )
            obs = later
        episodes.append(steps)
    return episodes


def table(rows, without=()):
    return pa.Table.from_pylist(list(rows)).drop_columns(list(without))


def flat(episodes):
    return [step for steps in episodes for step in steps]


def assert_reads_as(log, episodes, option, dropped=0):
    store, clean = prepared(log), prepared(table(flat(episodes)))
    assert transitions(store) == transitions(clean)
    assert store.manifest.profile.lengths == clean.manifest.profile.lengths
    assert sum(store.manifest.accounting.dropped.values()) == dropped
    assert option in " ".join(store.manifest.notes)
    assert store.manifest.warnings == ()


def in_turn(streams):
    return [each[at] for at in range(max(map(len, streams))) for each in streams if at < len(each)]


def with_resets(episodes):
    for earlier, steps in zip([None, *episodes], episodes, strict=False):
        if earlier:
            reset = {"obs": earlier[-1]["next_obs"], "next_obs": steps[0]["obs"], "reward": 0.0}
            yield steps[0] | reset
        yield from steps


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("without", [(), ("next_obs",), ("next_obs", "truncated")])
def test_a_clean_log_is_left_alone(seed, without):
    episodes = walks(seed, [3, 8, 40][seed % 3], sparse=seed % 2, discrete=seed % 4 > 1)
    rows = [row | {"site": f"s{seed * n % 3}"} for n, row in enumerate(flat(episodes))]
    manifest = prepared(table(rows, without)).manifest
    assert (manifest.notes, manifest.warnings, manifest.recognised) == ((), (), {})


@pytest.mark.parametrize("shard_rows", [9, 1000])
def test_shuffled_rows_are_rejoined(shard_rows):
    episodes = walks(0)
    log = table(flat(episodes))
    with small_pieces(shard_rows):
        shuffled = log.take(np.random.default_rng(0).permutation(len(log)))
        assert_reads_as(shuffled, episodes, "--chain rejoin")


def test_shuffled_rows_that_cannot_be_rejoined_keep_their_transitions_and_get_no_verdict():
    random = np.random.default_rng(0)
    obs, later = random.integers(1, 6, (2, 300))
    log = {"obs": obs, "action": obs % 2, "reward": later, "next_obs": later}
    data = OfflineData(log)
    found = [(o[0], n[0]) for o, _, _, n, _ in transitions(data.members[0].store)]
    assert sorted(found) == sorted(zip(obs, later, strict=True))
    assert "no policy can be judged" in data.warnings[0]
    with pytest.raises(ValueError, match="cannot be joined into whole episodes"):
        Evidence.of(data, 1.0, None)


def test_noise_between_next_observations_and_the_rows_after_is_no_shuffle():
    rows = [row | {"next_obs": [x + 0.01 for x in row["next_obs"]]} for row in flat(walks(0))]
    manifest = prepared(table(rows)).manifest
    assert (manifest.accounting.episodes, manifest.notes) == (6, ())
    assert "--chain split" in manifest.warnings[0]
    assert warnings_of(table(rows), chain="keep") == ""


def test_a_run_ends_where_the_next_state_is_not_the_next_rows(tmp_path):
    rows = ["1,0,1,2", "2,1,1,3", "3,0,1,2", "9,1,1,8", "8,0,1,9"]
    store = prepared(write_csv(tmp_path / "log.csv", rows, "s,a,r,s'"))
    assert [(each[0], each[3]) for each in transitions(store)] == [
        ([s], [later]) for s, later in [(1, 2), (2, 3), (3, 2), (8, 9), (9, 8)]
    ]
    assert store.manifest.accounting.episodes == 2


def test_reset_rows_are_dropped_also_among_interleaved_environments():
    episodes = walks(1, 9)
    assert_reads_as(table(with_resets(episodes)), episodes, "--reset-rows drop", dropped=8)
    streams = [[row | {"env_id": n} for row in with_resets(episodes[n::3])] for n in range(3)]
    assert_reads_as(table(in_turn(streams)), episodes, "--reset-rows drop", dropped=6)


def test_with_sparse_rewards_reset_rows_need_the_option():
    episodes = walks(1, sparse=True)
    log = table(with_resets(episodes))
    assert "pass --reset-rows drop" in warnings_of(log)
    assert transitions(prepared(log, reset_rows="drop")) == transitions(
        prepared(table(flat(episodes)))
    )


@pytest.mark.parametrize("name", ["env_id", "Worker", "furnace"])
def test_interleaved_environments_are_told_apart(name):
    episodes = walks(2, 9)
    rows = in_turn([[row | {name: f"e{n}"} for row in flat(episodes[n::3])] for n in range(3)])
    store, clean = (prepared(table(each, ["next_obs"])) for each in (rows, flat(episodes)))
    assert transitions(store) == transitions(clean)
    assert (store.manifest.columns["episode"], store.manifest.warnings) == ((name,), ())
    assert "3 environments are interleaved" in warnings_of(table(rows, ["next_obs", name]))


def test_episode_ids_that_each_environment_counts_for_itself_are_joined_with_its_id():
    episodes = walks(2)
    rows = [row | {"env": n % 3, "episode": n // 3} for n, e in enumerate(episodes) for row in e]
    assert prepared(table(rows)).manifest.columns["episode"] == ("env", "episode")


def test_an_id_of_an_unknown_name_is_pointed_out():
    rows = [row | {"patient": n} for n, steps in enumerate(walks(3)) for row in steps]
    log = table(rows, ["next_obs", "terminated", "truncated"])
    assert "pass --column episode=patient" in warnings_of(log)


def test_a_tail_of_zeros_is_dropped():
    episodes = walks(4)
    zero = dict.fromkeys(["obs", "next_obs"], [0.0] * 3) | {"action": 0.0, "reward": 0.0}
    zero |= {"terminated": False, "truncated": False}
    assert_reads_as(table(flat(episodes) + [zero] * 30), episodes, "--zero-rows drop", dropped=30)
    lake = {"obs": [0, 0, 4, 5] * 9 + [0] * 40, "action": [0, 1, 2, 1] * 9 + [0] * 40}
    lake["masks"] = [1, 1, 1, 0] * 9 + [0] * 40
    for options in ({}, {"categorical": "obs"}):
        counts = prepared(lake, **options).manifest.accounting
        assert (counts.transitions, counts.terminated_episodes) == (36, 9)
        assert counts.dropped == {"all zeros": 40}


def test_real_steps_of_zeros_are_kept():
    random = np.random.default_rng(0)
    obs, action, reward = random.integers(2, size=(3, 600))
    log = {"obs": obs, "action": action, "reward": reward * obs}
    sold_out = {name: np.tile([3, 1, 0, 0, 0], 9) for name in log} | {"episode": np.arange(45) // 5}
    for each in (
        log | {"env_id": np.arange(600) % 4},
        log | {"episode": np.arange(600), "done": np.ones(600)},
        sold_out,
        sold_out | {"done": np.arange(45) % 5 == 4},
    ):
        assert prepared(each).manifest.accounting.dropped == {}


def row_for_each_observation(steps, leads):
    """With the action that led to it, or else the one taken there. The odd row out has zeros."""
    acts = [{name: step[name] for name in ("action", "reward")} for step in steps]
    acts.insert(0 if leads else len(steps), {"action": 0.0, "reward": 0.0})
    for at, obs in enumerate([steps[0]["obs"], *(step["next_obs"] for step in steps)]):
        is_last = at == len(steps)
        flags = {"is_first": not at, "is_last": is_last}
        yield {"obs": obs, **acts[at], **flags, "is_terminal": is_last and steps[-1]["terminated"]}


@pytest.mark.parametrize(("leads", "option"), [(True, "--shift"), (False, "--last-row")])
def test_placeholder_rows_are_settled_by_known_flags_and_warned_of_otherwise(leads, option):
    episodes = walks(5)
    log = table(row for steps in episodes for row in row_for_each_observation(steps, leads))
    assert_reads_as(log, episodes, option)
    unknown = log.drop_columns("is_first").rename_columns({"is_last": "done"})
    assert f"pass {option}" in warnings_of(unknown)
    assert prepared(log, shift={"action": 0}).manifest.notes == ()
    assert prepared(log, rules=1).manifest.notes == ()


@pytest.mark.parametrize(("name", "going"), [("not_done", 1), ("masks", 1), ("discount", 0.99)])
def test_a_flag_that_is_0_at_a_termination(name, going):
    episodes = walks(6)
    rows = [row | {name: going * (not row["terminated"])} for row in flat(episodes)]
    store = prepared(table(rows, ["terminated"]))
    assert transitions(store) == transitions(prepared(table(flat(episodes))))
    assert store.manifest.recognised == {"columns": {"terminated": (f"-{name}",)}}


@pytest.mark.parametrize("values", [[0, 0.1, 0.2], [0, 1, 1], [1, 1, 1]])
def test_a_discount_on_a_price_ends_no_episode(values):
    rows = [
        row | {"discount": float(values[at % 3]), "done": at == len(steps) - 1}
        for steps in walks(6)
        for at, row in enumerate(steps)
    ]
    manifest = prepared(table(rows, ["terminated", "truncated"])).manifest
    assert (manifest.accounting.episodes, manifest.accounting.terminated_episodes) == (6, 6)
    assert "discount" in manifest.ignored_columns


def test_gaps_in_regular_times_are_warned_of_and_irregular_times_are_not():
    random = np.random.default_rng(0)
    log = {"obs": random.normal(size=200).cumsum(), "action": random.integers(2, size=200)}
    minutes = 10 * np.arange(200) + 600 * (np.arange(200) // 70)
    times = np.datetime64("2026-01-01T00:00:00") + minutes.astype("timedelta64[m]")
    assert "are 2 longer gaps" in (warning := warnings_of(log | {"timestamp": times}))
    assert warning.endswith("pass --max-gap 15min.")
    assert warnings_of(log | {"timestamp": times}, max_gap="15min") == ""
    assert warnings_of(log | {"timestamp": random.exponential(size=200).cumsum()}) == ""


def test_files_with_no_marks_may_each_be_an_episode(tmp_path):
    for number, steps in enumerate(walks(7, 3)):
        log = table(steps, ["next_obs", "terminated", "truncated"])
        write_parquet(tmp_path / "trials" / f"{number}.parquet", log)
    assert "pass --episode-per-file" in warnings_of(tmp_path / "trials")
    assert "per-file" not in warnings_of(tmp_path / "trials", episode_per_file=False)
    manifest = prepared(tmp_path / "trials", episode_per_file=True).manifest
    assert (manifest.accounting.episodes, manifest.accounting.final_observations) == (3, 3)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda row: {"reward": 0.0}, "Every reward in reward is 0"),
        (lambda row: {"weight": 70 + row["reward"]}, "pass --column weight= with no name"),
        (
            lambda row: {"done": row["terminated"] or row["truncated"], "terminated": False},
            "pass --column terminated= --column truncated=",
        ),
        (
            lambda row: {"action": [round(2 * row["action"]), row["action"]]},
            "only a few whole numbers in action[0] (0, 1, 2)",
        ),
    ],
)
def test_what_is_left_open_is_warned_of(change, words):
    assert words in warnings_of(table(row | change(row) for row in flat(walks(8))))


def test_unrelated_rows_look_like_single_decisions():
    random = np.random.default_rng(0)
    log = {"obs": random.normal(size=(100, 4)), "action": random.integers(3, size=100)}
    assert "pass --one-step" in warnings_of(log)
    assert warnings_of(log | {"obs": log["obs"].cumsum(axis=0)}) == ""


def test_a_next_observation_that_is_the_next_episodes_start():
    rows = flat(walks(9))
    rows = [
        row | {"next_obs": later["obs"]}
        for row, later in zip(rows, [*rows[1:], rows[0]], strict=True)
    ]
    assert warnings_of(table(rows)).endswith("pass --column next_obs=.")


def test_end_flags_in_their_places_speak_against_a_shuffle():
    random = np.random.default_rng(0)
    obs, later = random.normal(size=(2, 60, 3))
    log = {"obs": obs, "next_obs": later, "action": obs[:, 0], "done": np.arange(60) % 10 == 9}
    for each in (log, log | {"episode": np.arange(60) // 10}):
        manifest = prepared(each).manifest
        assert manifest.accounting.episodes == 6
        assert "pass --chain rejoin" in manifest.warnings[0]


def test_reset_rows_among_interleaved_episodes_that_have_ids():
    episodes = walks(1, 9)
    streams = []
    for env in range(3):
        rows = list(with_resets(episodes[env::3]))
        ended = np.cumsum([0, *(row["terminated"] or row["truncated"] for row in rows)])
        streams.append(
            [row | {"episode": 10 * env + n} for row, n in zip(rows, ended, strict=False)]
        )
    assert_reads_as(table(in_turn(streams)), episodes, "--reset-rows drop", dropped=6)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("sparse", "discrete"), [(False, False), (True, True)])
def test_a_few_of_dreamers_episodes_in_either_order(tmp_path, version, sparse, discrete):
    episodes = walks(3, 3, sparse, discrete)
    for number, steps in enumerate(episodes):
        rows = table(row_for_each_observation(steps, leads=True)).to_pydict()
        rows["action"] = np.roll(rows["action"], 2 - version).astype(int if discrete else float)
        np.savez(tmp_path / f"{number}.npz", **rows, value=rows["reward"])
    store = prepared(str(tmp_path / "*.npz"))
    assert transitions(store) == transitions(prepared(table(flat(episodes))))


def test_columns_that_only_look_like_a_layouts_are_not_taken_for_it():
    rows = flat(walks(4))
    extra = [
        row | {"next_reward": 9.0, "next_done": False, "actor": ["human", "policy"][at // 5 % 2]}
        for at, row in enumerate(rows)
    ]
    assert prepared(table(extra)).manifest.digest == prepared(table(rows)).manifest.digest


def test_a_next_observation_of_an_unknown_name_is_found():
    rows = [row | {"later": row["next_obs"]} for row in flat(walks(4))]
    assert prepared(table(rows, ["next_obs"])).manifest.columns["next_obs"] == ("later",)


def test_a_weekly_pattern_is_not_settled_as_seven_streams():
    days = np.arange(280)
    log = {"obs": 50.0 * (days % 7) + 0.1 * days, "action": days % 2, "weekday": days % 7}
    assert prepared(log).manifest.accounting.episodes == 1


@pytest.mark.parametrize("scale", [1, 0.5])
def test_each_environments_unfilled_slots_are_dropped(scale):
    states = np.zeros((41, 2, 1))
    states[:11] = scale * (np.arange(22) % 5 + 1).reshape(11, 2, 1)
    filled = np.repeat(np.arange(40) < 10, 2).reshape(40, 2)
    log = {"obs": states[:-1] * filled[..., None], "next_obs": states[1:], "action": filled * 1}
    counts = prepared(log | {"reward": filled * 1.0}, axes="step,env").manifest.accounting
    assert (counts.transitions, counts.dropped) == (20, {"all zeros": 60})
