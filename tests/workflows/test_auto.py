"""--algo auto: what it enters, how it chooses, and the run that it leaves."""

import json
from dataclasses import replace

import numpy as np
import pytest

from offbeat import (
    InputError,
    Job,
    OfflineData,
    OfflinePreLearner,
    Sweep,
    TorchLearner,
    Trainer,
    load_policy,
)
from offbeat.algos.auto import Auto
from offbeat.core.spaces import Field, ObservationSpace
from offbeat.core.spec import Moments, Statistics
from offbeat.core.traits import Traits
from offbeat.evaluation.candidates import candidate_for
from offbeat.evaluation.contest import Contest, Worth
from offbeat.prelearners import ScaleObservations
from offbeat.tracking.choice import Round
from offbeat.tracking.run_files import RunFiles
from offbeat.workflows.auto import trials
from offbeat.workflows.auto.budget import Budget
from offbeat.workflows.auto.habits import Habits
from offbeat.workflows.auto.portfolio import portfolio
from tests.algos.toys import SPECS
from tests.support import ROOT, offbeat, random_log, write_log

USUAL = Traits(
    rows=50_000,
    length=200,
    numbers=4,
    terminates=False,
    ending_share=0,
    reward_mean=0,
    reward_spread=1,
    wait=0,
    jitter=0.1,
    repeated_share=0,
)
NOISY, STEADY, PURPOSEFUL = Habits(0.4, 0.1, 0.02), Habits(0.001, 0.95, 0), Habits(0.05, 0.9, 0.02)


def entered(space, habits=None, job=None, has_rewards=True, **traits):
    spec = replace(SPECS[space], has_rewards=has_rewards)
    entries = portfolio(Job(data="log", **job or {}), spec, replace(USUAL, **traits), habits)
    return " ".join(each.algo["name"] + f"*{each.chunk}" * (each.chunk > 1) for each in entries)


@pytest.mark.parametrize(
    ("expected", "arguments"),
    [
        ("bc iql rebrac", {"space": "continuous", "habits": NOISY}),
        ("bc iql", {"space": "continuous", "habits": STEADY}),
        ("flowbc bc iql rebrac", {"space": "continuous", "habits": Habits(0.4, 0.1, 0.5)}),
        ("flowbc*8 ifql*8", {"space": "continuous", "habits": PURPOSEFUL}),
        ("flowbc*2 ifql*2", {"space": "continuous", "habits": PURPOSEFUL, "length": 12}),
        (
            "bc iql",
            {"space": "continuous", "habits": PURPOSEFUL, "job": {"algo": {"chunks": False}}},
        ),
        ("flowbc*8", {"space": "continuous", "habits": PURPOSEFUL, "has_rewards": False}),
        ("bc", {"space": "discrete", "reward_mean": 1, "reward_spread": 0}),
        (
            "bc cql iql",
            {"space": "discrete", "reward_mean": 1, "reward_spread": 0, "terminates": True},
        ),
        ("spibb cql iql", {"space": "masked", "repeated_share": 0.9}),
        ("bc iql", {"space": "continuous", "habits": replace(PURPOSEFUL, chance=0.8)}),
        ("bc iql", {"space": "continuous", "habits": PURPOSEFUL, "jitter": 0.3}),
        ("flowbc*8 ifql*8", {"space": "continuous", "habits": NOISY, "wait": 500}),
        ("bc iql", {"space": "mixed"}),
        ("bc iql", {"space": "discrete", "job": {"prelearner": {"chunk": 2}}}),
        ("regression", {"space": "candidates", "length": 1}),
        ("bc cql iql", {"space": "images", "length": 1}),
        ("bc cql iql", {"space": "discrete", "length": 1, "job": {"learners": 2}}),
    ],
)
def test_the_portfolio_follows_from_the_logs_traits(expected, arguments):
    assert entered(**arguments) == expected


def test_more_minutes_buy_more_updates_and_images_fewer():
    def planned(space, **algo):
        spec = replace(SPECS[space], statistics=Statistics(Moments(100_000)))
        job = Job(data="log", algo=algo)
        return Budget.of(job, spec).final(portfolio(job, spec, USUAL, None)[-1])

    assert planned("discrete", minutes=20) == pytest.approx(4 * planned("discrete"), rel=0.05)
    assert planned("images") < planned("discrete") / 2


def test_large_images_leave_no_time_for_trials_unless_they_are_given_more():
    seen = ObservationSpace((), (Field("view", (84, 84, 3)),))
    spec = replace(SPECS["images"], observations=seen, statistics=Statistics(Moments(100_000)))
    jobs = [Job(data="log", algo=algo, batch_size=64) for algo in ({}, {"minutes": 600})]
    found = [Budget.of(job, spec).affords(portfolio(job, spec, USUAL, None)) for job in jobs]
    assert found == [False, True]


def finalists(**leads):
    """Each has these values at 50 rows, with noise of its own."""
    random = np.random.default_rng(0)
    worths = {
        name: None if lead is None else Worth(lead + random.normal(size=(3, 50)), np.arange(50))
        for name, lead in leads.items()
    }
    return trials.finalists(Round(1, trials.scored(worths)))


def test_the_most_cautious_stays_unless_it_is_clearly_behind():
    assert finalists(clone=0, mild=0.1, bold=0.2) == ["clone", "bold"]
    assert finalists(clone=0, mild=5, bold=5.1) == ["mild", "bold"]
    assert finalists(clone=0, mild=None, bold=5) == ["bold"]
    assert finalists(clone=None) == []


@pytest.mark.parametrize(("carried", "expected"), [(0, 0), (0.95, 0.95)])
def test_habits_tell_a_lasting_departure_from_noise(tmp_path, carried, expected):
    random, drift = np.random.default_rng(0), np.zeros(6000)
    for row in range(1, 6000):
        drift[row] = carried * drift[row - 1] + random.normal(0, (1 - carried**2) ** 0.5)
    obs = random.normal(size=6000)
    log = write_log(
        tmp_path / "log.parquet",
        **random_log([200] * 30)
        | {"obs": obs, "next_obs": np.roll(obs, -1), "action": obs + drift},
    )
    habits = Habits.of(OfflineData(log), 1, 300, "auto")
    assert (habits.variety, habits.persistence) == pytest.approx((0.5, expected), abs=0.12)
    assert habits.many_moded < 0.1
    assert habits.chance == pytest.approx(0.5, abs=0.1)  # the observations are independent


@pytest.fixture
def delayed(tmp_path):
    """Three steps. The first's rare action, 1, is paid 10 at the last. Observations are noisy."""
    random = np.random.default_rng(0)
    action = 1 * (random.random((500, 3)) < 0.3)
    paid = np.column_stack([0 * action[:, 0], action[:, 0], action[:, 0]])
    step = np.tile(np.arange(3), 500)
    obs = np.column_stack([step, paid.ravel(), random.normal(size=1500)])
    columns = {"action": action.ravel(), "reward": 10.0 * (step == 2) * paid.ravel()}
    return write_log(tmp_path / "log.parquet", obs=obs, terminated=step == 2, **columns)


def lead_of_the_rare_action(data, *transforms):
    unseen = [replace(each.split, share=0.6) for each in data.members]
    prelearner = OfflinePreLearner(data.spec, [*transforms, ScaleObservations()], gamma=0.9)
    contest = Contest(data, unseen, prelearner, rows=5000)
    assert sum(len(each) for each in contest._episodes) == data.spec.statistics.transitions
    never, always = (
        contest.worth(candidate_for(f"always:{a}", data.spec, False), 400, 0) for a in "01"
    )
    return always.lead_over(never)


def test_a_worth_is_the_value_at_the_average_logged_state_and_held_out_rows_play_no_part(delayed):
    lead, error = lead_of_the_rare_action(OfflineData(delayed, holdout=0.5))
    assert lead == pytest.approx(0.81 * 10 / 3, abs=0.2)
    assert error < 0.2


def test_a_worth_is_of_the_rewards_that_the_job_trains_for(delayed):
    def as_costs(episodes, spec):
        return episodes.with_columns(reward=-episodes["reward"])

    lead, _ = lead_of_the_rare_action(OfflineData(delayed), as_costs)
    assert lead == pytest.approx(-0.81 * 10 / 3, abs=0.2)


def test_a_worth_heeds_the_rows_weights(tmp_path):
    """A quarter of the rows weigh 9, and pay for action 0. The others pay for action 1."""
    action, is_heavy = np.arange(2000) % 2, np.arange(2000) // 2 % 4 == 0
    columns = {"action": action, "reward": 1.0 * (action != is_heavy), "weight": 1.0 + 8 * is_heavy}
    log = write_log(tmp_path / "log.parquet", obs=np.zeros(2000), **columns)
    data = OfflineData(log, one_step=True, columns={"weight": "weight"})
    assert lead_of_the_rare_action(data)[0] == pytest.approx(0.25 - 0.75, abs=0.06)


def job_for(log, out, **settings):
    return Job(data=log, out=out, mlflow={"enabled": False}, **{"updates": 600} | settings)


def test_it_leaves_cloning_for_a_clear_gain_and_the_result_is_an_ordinary_run(tmp_path, delayed):
    run = RunFiles(tmp_path / "run")
    result = Trainer(job_for(delayed, run.path, algo={"hidden": [32]}, batch_size=64)).fit()
    choice = run.choice()
    assert [each.name for each in choice.trials] == ["000-bc", "001-cql", "002-iql"]
    assert not choice.rounds[0].scores[0].keeps_up
    assert (result["chosen_because"], result["updates"]) == (choice.reason, 600)
    assert choice.chosen.endswith(result["algorithm"])
    assert load_policy(run.path).act([0, 0, 0]) == 1
    assert RunFiles(run.trials).is_sweep
    assert "How the algorithm was chosen" in run.report_file.read_text()

    again = Trainer(Job.from_yaml(run.job_file, {"out": tmp_path / "again"})).fit()
    assert again["weights_sha256"] == result["weights_sha256"]
    more = Trainer(job_for(delayed, run.path, resume=True, updates=610, batch_size=64)).fit()
    assert (more["algorithm"], more["updates"]) == (result["algorithm"], 610)
    onward = Trainer(job_for(delayed, tmp_path / "onward", init_from=run.path, updates=2)).fit()
    assert onward["algorithm"] == result["algorithm"]


@pytest.mark.slow
def test_a_job_that_is_stopped_among_its_trials_resumes_to_the_same_weights(
    tmp_path, monkeypatch, log
):
    settings = {"algo": {"hidden": [8]}, "updates": 40, "holdout": 0.2, "resume": True}
    expected = Trainer(job_for(log, tmp_path / "whole", **settings)).fit()
    keep = trials.Trials._round

    def stop_after(self, *arguments):
        keep(self, *arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(trials.Trials, "_round", stop_after)
        Trainer(job_for(log, tmp_path / "run", **settings)).fit()
    found = Trainer(Job.from_yaml(tmp_path / "run/job.yaml", {"resume": True})).fit()
    assert found["weights_sha256"] == expected["weights_sha256"]
    assert RunFiles(tmp_path / "run").choice() == RunFiles(tmp_path / "whole").choice()


def test_a_log_without_rewards_is_cloned_and_says_so(tmp_path, caplog):
    columns = {k: v for k, v in random_log([20] * 5, discrete=True).items() if k != "reward"}
    log = write_log(tmp_path / "log.parquet", **columns)
    assert Trainer(job_for(log, tmp_path / "run", updates=2)).fit()["algorithm"] == "bc"
    assert "pass --column reward=NAME" in caplog.text


def test_what_needs_a_named_algorithm_says_so(tmp_path, log):
    with pytest.raises(InputError, match="auto is for `offbeat train`"):
        Sweep(data=log, grid={"seed": [0, 1]}, out=tmp_path / "sweep")
    with pytest.raises(InputError, match="name one, such as iql"):
        TorchLearner(Auto(), SPECS["discrete"])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--learners", 2)], ids=["here", "two learners"])
def test_the_command_needs_no_algorithm_and_mlflow_gets_the_choice(tmp_path, flags):
    import mlflow

    log = ROOT / "examples/demo/cartpole.parquet"
    done = offbeat("train", log, "--updates", 40, "--out", "run", "--json", *flags, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert result["chosen_because"] in done.stderr
    client = mlflow.MlflowClient(result["mlflow_tracking_uri"])
    assert "auto.json" in [each.path for each in client.list_artifacts(result["mlflow_run_id"])]
    assert client.get_run(result["mlflow_run_id"]).data.params["algo.name"] == result["algorithm"]


def test_a_job_that_keeps_to_its_origin_resumes_with_its_batches_and_heeds_a_ban_on_chunks(
    tmp_path, make_job, log
):
    Trainer(origin := make_job("dt", algo={"name": "dt", "width": 8}, updates=1)).fit()
    for updates in (1, 2):
        job = job_for(log, tmp_path / "on", init_from=origin.out, resume=True, updates=updates)
        assert Trainer(job).fit()["metrics"]["num_rows_trained_lifetime"] == 64 * updates
    Trainer(origin := make_job("chunks", prelearner__chunk=2, updates=1)).fit()
    with pytest.raises(InputError, match="plays chunks"):
        Trainer(job_for(log, tmp_path / "no", init_from=origin.out, algo={"chunks": False})).fit()


def test_a_close_call_is_settled_by_more_fits():
    def worths(*leads):
        zero = Worth(np.zeros((3, 50)), np.arange(50))
        return {"cautious": zero, "bold": replace(zero, values=zero.values + np.c_[list(leads)])}

    fits = [worths(0, 1, 2), worths(2, 1, 0), worths(1, 1.3, 1)]
    assert trials.is_close(trials.scored(fits[0]))
    assert not trials.is_close(trials.scored(worths(-2, 0.3, 2)))
    both = {name: trials.pooled([*(each[name] for each in fits), None]) for name in fits[0]}
    cautious = trials.scored(both)[0]
    assert (cautious.behind, cautious.margin) == pytest.approx((31 / 30, 0.1))
    assert not (cautious.keeps_up or trials.is_close([cautious]))


def test_amounts_with_near_rewards_get_softer_weights_than_choices():
    def beta(space, habits):
        entries = portfolio(Job(data="log"), SPECS[space], USUAL, habits)
        return next(e.unless_suited["beta"] for e in entries if e.algo["name"] == "iql")

    assert (beta("continuous", NOISY), beta("discrete", None)) == (1, 2)
