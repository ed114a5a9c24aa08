import html
import json
import re
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from offbeat import InputError, Trainer, explain, select
from offbeat.cli.main import cli
from offbeat.tracking.explained import Explained
from offbeat.tracking.terminal import explanation_lines
from tests.evaluation.explaining.logs import importance_of, ward_log
from tests.support import write_log

NAMES = ['he said "hi"', "it's $HOME", "a.b", "order", "<img src=x>", "bell\x1b[2J", "größe!"]
WORDS = np.array(["'); DROP TABLE t; --", "<script>alert(1)</script>", "two\nlines", "plain"])


def through_a_shell(word):
    return subprocess.check_output(["bash", "-c", f"printf %s {word}"], text=True)


def test_names_and_labels_stay_text_in_the_rule_the_shell_and_the_page(tmp_path):
    random, rows = np.random.default_rng(0), 2000
    columns = {name: random.integers(10, size=rows) for name in NAMES}
    columns |= {"the word": random.choice(WORDS, rows), "grid": random.integers(9, size=(rows, 3))}
    log = write_log(tmp_path / "<b>.parquet", **columns, action=random.choice(WORDS, rows))
    options = {"columns": {"obs": list(columns)}, "one_step": True}
    for names in (NAMES[:3], NAMES[3:5], NAMES[5:]):

        def policy(batch, names=names):
            asked = np.all([batch[name] > 1 for name in names], axis=0) & (batch["grid"][:, 1] > 2)
            return np.where(asked, WORDS[0], np.where(batch["the word"] == WORDS[2], *WORDS[1:3]))

        found = explain(policy, log, depth=5, report=tmp_path / "page.html", **options)
        assert found["fidelity"] == 1
        heeded = {name for name, share in importance_of(found).items() if share}
        assert heeded == {*names, "grid[2]", "the word"}
        assert through_a_shell(Explained(found).pasted_rule) == found["rule"]
        assert all(map(str.isprintable, explanation_lines(Explained(found))))
        page = (tmp_path / "page.html").read_text().replace("<wbr>", "")
        assert not re.search(r"<(script|img|link|b>\.)|https?://", page)
        assert all(text in html.unescape(page) for text in (*names, *WORDS[:2]))
        assert re.findall(r'id="(\w+)"', page) == ["tree", "departures", "importance"]


@pytest.mark.parametrize("rule", ["a > 1", "a = 'b!'", "\"$a\" = '`b` \\'", "\"a\nb\" = 'é\\'"])
def test_the_pasted_rule_is_one_word_of_a_shell(rule):
    assert through_a_shell(Explained({"rule": rule}).pasted_rule) == rule


def test_a_name_that_sql_takes_for_another_is_left_out(tmp_path):
    x, y = np.random.default_rng(0).random((2, 300))
    log = write_log(tmp_path / "log.parquet", X=x, x=y, current_date=y, action=np.arange(300) % 2)
    options = {"columns": {"obs": "X,x,current_date"}, "one_step": True}
    found = explain(lambda batch: batch["x"] > 0.5, log, **options)
    assert "cannot name x, current_date" in found["notes"][0]


def test_the_printed_rule_goes_through_evaluate(tmp_path):
    log, options = ward_log(tmp_path, 900, reward=np.random.default_rng(1).random(900))
    flags = "--one-step", "--on-missing", "fill", "--column", "obs=age,severity,lactate,ward,smokes"
    rule = "rule:if(ward = 'o''hare' OR lactate > 2, 'high', 'low')"
    done = CliRunner().invoke(cli, ["explain", rule, "--data", str(log), *flags])
    assert done.exit_code == 0, done.output
    pasted = through_a_shell(done.stdout.partition("quoted for a shell\n")[2].splitlines()[0])
    assert select(pasted, log, against=rule, **options)["gain"]["value"] == 0


def test_a_run_keeps_its_explanation_and_needs_no_reward(tmp_path, make_job):
    log, options = ward_log(tmp_path, 600, cost=np.random.default_rng(1).random(600))
    options["columns"]["reward"] = "gain"
    data = {"source": str(log), "derive": {"gain": "1 - cost"}, **options}
    Trainer(job := make_job(data=data, algo="bc")).fit()
    pq.write_table(pq.read_table(log).drop(["cost"]), bare := tmp_path / "bare.parquet")
    [checkpoint] = sorted(job.out.glob("checkpoints/update-*"))[-1:]
    found = explain(checkpoint, bare, depth=2)
    assert set(importance_of(found)) == set(options["columns"]["obs"])
    kept = json.loads((job.out / "explanation.json").read_text())
    assert (kept["format"], kept["format_version"]) == ("offbeat explanation", 1)
    assert kept["rule"] == found["rule"]
    page = (job.out / "report.html").read_text()
    assert re.findall(r'id="(\w+)"', page)[:4] == ["verdict", "tree", "departures", "importance"]
    assert f"<code>checkpoints/{checkpoint.name}</code>" in page


@pytest.mark.parametrize(
    ("policy", "asked", "message"),
    [
        ("uniform", {}, "nothing to explain"),
        ("always:low", {"depth": 0}, "Setting depth"),
        ("always:low", {"dept": 2}, "no such setting"),
        ("always:low", {"report": "page.txt"}, "name an .html file"),
        ("always:low", {"where": ["age = 30"]}, "too few to explain"),
        ("rule:agee > 3", {}, "Did you mean 'age'"),
        ("no/such/run", {}, "no/such/run"),
    ],
)
def test_bad_input(tmp_path, policy, asked, message):
    log, options = ward_log(tmp_path, 200)
    with pytest.raises(InputError, match=message):
        explain(policy, log, **options | asked)
