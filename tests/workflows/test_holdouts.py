"""What is held out for a verdict is what no judged run, and no ancestor of one, trained on."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv as pacsv
import pytest
import yaml

from offbeat import Job, OfflineData, Trainer
from offbeat.datasets.streaming.blocks import blocks_of
from offbeat.tracking.run_files import RunFiles
from offbeat.training.hooks.reporting import gather_facts
from offbeat.training.inputs import open_data
from offbeat.training.lineage import Lineage
from offbeat.workflows.holdouts import open_held_out, reward_of
from tests.support import FIXTURES

ROWS = 300
QUICK = {"algo": {"name": "bc", "hidden": [4]}, "updates": 2, "mlflow": {"enabled": False}}


def day(number, without=()):
    """A hundred episodes of three steps. The observation is the row's number among all days'."""
    row = np.arange(ROWS) + number * ROWS
    columns = {"episode": row // 3, "obs": row * 1.0, "action": row % 2, "rew": row % 5 / 5}
    columns |= {"terminated": row % 3 == 2, "cost": row % 7 / 7, "minute": row, "date": row // 30}
    columns |= {"user": row // 3 % 25, "town": row // 3 % 20}
    return pa.table(columns).drop_columns(list(without))


@pytest.fixture
def write(tmp_path):
    def written(number, without=()):
        (tmp_path / "log").mkdir(exist_ok=True)
        pacsv.write_csv(day(number, without), path := tmp_path / "log" / f"{number}.csv")
        return path

    return written


def rows_of(data, held_out):
    blocks = [each.load() for each in blocks_of(data.members, data.spec, held_out)]
    return {int(obs) for each in blocks for obs in each["obs"][each.keep, 0]}


@pytest.fixture
def run(tmp_path):
    """Writes the records of a run, without training, and notes the rows on its training side."""

    def recorded(name, source, parent=None, options=None, **settings):
        origin = parent and str(parent.path)
        job = Job(data={"source": source, **(options or {})}, init_from=origin, **QUICK, **settings)
        files, data = RunFiles(tmp_path / name), open_data(job)
        files.path.mkdir()
        files.job_file.write_text(job.to_yaml())
        files.progress_file.touch()
        files.write_facts(gather_facts(data, Lineage.inherited(origin)))
        files.trained = rows_of(data, False)
        return files

    return recorded


def judged(source, *runs, **options):
    data, warnings = open_held_out(source, {r.path.name: r for r in runs}, None, options)
    return rows_of(data, True), warnings, data


def as_first_format(files):
    facts = json.loads(files.facts_file.read_text()) | {"format_version": 1}
    del facts["ancestors"], facts["lost_ancestors"]
    old = ("name", "source", "digest", "accounting")
    facts["datasets"] = [{key: each[key] for key in old} for each in facts["datasets"]]
    files.facts_file.write_text(json.dumps(facts))


def test_holdouts_of_every_kind_are_intersected(write, run):
    log = write(0)
    runs = [
        run("plain", log, holdout=0.8),
        run("seeded", log, holdout=0.9, split_seed=1),
        run("users", log, options={"columns": {"group": "user"}}, holdout=0.8),
        run("towns", log, options={"columns": {"group": "town"}}, holdout=0.8),
        run("dated", log, holdout_after=1),
        run("timed", log, options={"columns": {"time": "minute"}}, holdout_after=50),
    ]
    held, warnings, _ = judged(log, *runs)
    assert held == set(range(ROWS)).difference(*(each.trained for each in runs)) != set()
    assert not any("trained on episodes" in each for each in warnings)


def test_ancestors_count_after_their_folders_are_gone(write, run):
    log = write(0)
    first = run("first", log, holdout=0.7)
    second = run("second", log, first, holdout=0.7, split_seed=1)
    third = run("third", log, second, holdout=0.7, split_seed=2)
    for each in (first, second):
        shutil.rmtree(each.path)
    held, warnings, _ = judged(log, third)
    assert held == set(range(ROWS)) - first.trained - second.trained - third.trained != set()
    assert not warnings


def test_an_old_runs_ancestors_are_followed_or_missed(write, run):
    log = write(0)
    first = run("first", log, holdout=0.6)
    second = run("second", log, first, holdout=0.6, split_seed=1)
    for each in (first, second):
        as_first_format(each)
    assert judged(log, second)[0] == set(range(ROWS)) - first.trained - second.trained
    write(1)
    assert judged(log.parent, second)[0] == set(range(ROWS, 2 * ROWS))
    shutil.rmtree(first.path)
    assert "of whose training there is no record" in judged(log, second)[1][0]


def test_with_nothing_left_everything_is_judged_and_warned_of(write, run):
    log = write(0)
    child = run("child", log, run("parent", log), holdout=0.5)
    held, [warning], _ = judged(log, run("sound", log, holdout=0.5), child)
    assert not held
    assert warning.startswith("child (or a run that it started from) trained on episodes")


@pytest.mark.parametrize("without", [(), ("episode",), ("episode", "terminated")])
def test_a_log_that_has_gained_files(write, run, without):
    folder, options = write(0, without).parent, {"episode_per_file": False}
    parent = run("parent", folder, options=options, holdout=0.5)
    write(1, without)
    child = run("child", folder, parent, options, holdout=0.5, split_seed=1)
    write(2, without)
    held, _, data = judged(folder, child)
    every = rows_of(data, False) | held
    # The last row of a continuing log becomes a transition only once another follows it.
    assert held | {299, 599} == every - parent.trained - child.trained | {299, 599}
    assert not held & (parent.trained | child.trained)


def test_episodes_that_a_new_file_renumbers_count_as_trained_on(write, run):
    first = run("first", write(1, ["episode"]), holdout=0.5)
    assert judged(write(0, ["episode"]).parent, first)[0] == set(range(ROWS))


def test_a_file_that_was_appended_to(write, run):
    log = write(0)
    whole, half = run("whole", log), run("half", log, holdout=0.5)
    pacsv.write_csv(pa.concat_tables([day(0), day(1)]), log)
    assert judged(log, whole)[0] == set(range(ROWS, 2 * ROWS))
    assert judged(log, half)[0] == set(range(2 * ROWS)) - half.trained


@pytest.mark.parametrize(
    "options",
    [
        {"columns": {"group": "user"}},
        {"columns": {"reward": "cost"}},
        {"derive": {"obs": "obs + 0.5"}, "keep": "obs"},
    ],
)
def test_a_moved_log_that_is_read_otherwise_is_still_the_runs(write, run, tmp_path, options):
    own = run("own", write(0), holdout=0.3)
    held, warnings, data = judged(write(0).rename(tmp_path / "moved.csv"), own, **options)
    assert (held, warnings) == (set(range(ROWS)) - own.trained, [])
    assert not data.splits_by_group


def test_a_group_declared_late_leaves_filtered_pieces_where_they_were(write, run):
    own = run("own", write(0), options={"where": "obs % 6 != 1"}, holdout=0.4)
    held, _, data = judged(write(0), own, columns={"group": "user"})
    assert held and rows_of(data, False) == own.trained


def test_splits_by_group(write, run):
    log = write(0)
    assert judged(log, run("a", log, None, {"columns": {"group": "user"}}, holdout=0.3))[
        2
    ].splits_by_group
    timed = OfflineData(log, holdout_after=5, columns={"group": "date"}, one_step=True)
    assert timed.splits_by_group
    assert not OfflineData(log, holdout_after=5, columns={"group": "user"}).splits_by_group


def test_a_time_holdout_on_other_logs(write, run, tmp_path):
    own = run("own", write(1), holdout_after=15)
    for other in (write(2), write(0)):
        held, warnings, data = judged(other, own)
        assert (held, warnings, len(rows_of(data, False))) == (set(), [], ROWS)
    assert judged(day(1), own)[0] == set(range(450, 600))
    assert judged(write(1), own, holdout_after=18)[0] == set(range(540, 600))
    assert judged(write(1), own, holdout_after=0)[0] == set(range(450, 600))


def test_the_reward_of_a_run(write, run):
    named = run("named", write(0), options={"columns": {"reward": "-cost"}})
    assert (reward_of(run("known", write(0))), reward_of(named)) == ("rew", "-cost")
    as_first_format(named)
    assert reward_of(named) == "-cost"
    assert reward_of(RunFiles(FIXTURES / "released/sweep/000-bc")) == "reward"


@pytest.mark.slow
def test_training_records_its_ancestors_and_warns_of_an_overlap(write, tmp_path, caplog):
    def train(name, **settings):
        job = Job(data=write(0), out=tmp_path / name, holdout=0.5, **QUICK | settings)
        Trainer(job).fit()
        return RunFiles(tmp_path / name)

    parent = train("parent")
    train("same", init_from=parent.path)
    assert "overlaps" not in caplog.text
    child = train("child", init_from=parent.path, split_seed=1)
    assert "the holdout overlaps rows that the --init-from run" in caplog.text
    ancestors = child.facts().ancestors
    assert [each.holdout.seed for each in ancestors] == [0]
    shutil.rmtree(parent.path)
    origin = yaml.safe_load(child.job_file.read_text())["init_from"]
    train("child", init_from=origin, split_seed=1, resume=True, updates=4)
    assert child.facts().ancestors == ancestors
