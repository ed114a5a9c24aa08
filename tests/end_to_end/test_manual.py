"""What the manual promises a newcomer."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from offbeat import Job
from offbeat.core.settings import Settings
from offbeat.datasets.options import DataOptions
from tests.end_to_end.manual import blocks_of, prose_of, run_examples
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = {"formats.md", "store.md", "binary-formats.md"}


def check_the_tutorials_results(folder):
    assert json.loads((folder / "choice.json").read_text())["verdict"] == "better"
    scored = pq.read_table(folder / "scored.parquet").to_pandas()
    assert (scored[scored.segment == "student"].predicted_action == "coupon").mean() > 0.7
    assert json.loads((folder / "decisions.jsonl").read_text())["segment"] == "student"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK else pytest.mark.slow)
        for page in PAGES
    ],
)
def test_the_examples_run(page, tmp_path):
    folder = run_examples(page, tmp_path)
    if page.name == "tutorial.md":
        check_the_tutorials_results(folder)
    if page.name == "guide-nightly.md":
        assert (ROOT / "examples" / "nightly" / "night.sh").read_text() in page.read_text()
        first, _, last = map(Path.read_text, sorted(folder.glob("runs/2026-*/promotion.json")))
        assert (json.loads(first)["version"], json.loads(last)["test"] > 0) == ("2", True)
        assert "tv" in (folder / "runs" / "2026-03-09" / "policy" / "policy.json").read_text()
        assert set(
            pq.read_table(folder / "logs" / "2026-03-09.parquet")["model_version"].to_pylist()
        ) <= {"2", "3"}
    if page.name == "guide-recommender.md":  # each guide's own commands require `better`
        shown = pq.read_table(folder / "shown.parquet").to_pandas()
        assert (shown.predicted_action >= "P080").mean() > 0.15
        assert (shown.predicted_propensity < 0.5).mean() == pytest.approx(0.04, abs=0.04)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in ("README.md", "benchmarks.md")],
    ids=lambda page: page.name,
)
def test_a_page_opens_with_an_example_that_runs(page):
    opening = re.split(r"^(?:## |\|)", page.read_text(), maxsplit=1, flags=re.MULTILINE)[0]
    assert any(block.runs for block in blocks_of(opening))


def job_keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        if isinstance(field.default, Settings):
            yield from job_keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize(("page", "settings"), [("training.md", Job), ("data.md", DataOptions)])
def test_every_setting_is_in_a_table(page, settings):
    lines = (ROOT / "docs" / page).read_text().splitlines()
    tables = "".join(line for line in lines if line.startswith("|"))
    assert [key for key in job_keys(settings) if f"`{key}`" not in tables] == []


def test_blocks_run_in_order_and_share_their_variables(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```yaml\n# job.yaml\nseed: 1\n```\n"
        "```sh\nWORD=shell; tail -1 job.yaml > seen\n```\n"
        "```python\nseen = open('seen').read()\n```\n"
        "<!-- not run: it fails -->\n```sh\nfalse\n```\n"
        "```python\nopen('result', 'w').write(seen)\n```\n"
        "- In a list:\n  ```sh\n  echo $WORD >> result\n  ```\n"
    )
    assert (run_examples(page, tmp_path) / "result").read_text() == "seed: 1\nshell\n"


@pytest.mark.parametrize("failing", ["sh\nfalse\ntrue", "python\n1 / 0"], ids=["sh", "python"])
def test_a_failed_block_is_named_and_its_server_ended(tmp_path, failing):
    page = tmp_path / "page.md"
    page.write_text(f"```sh\nsleep 600 & echo $! > pid\n```\n```{failing}\n```\n")
    with pytest.raises(pytest.fail.Exception, match=r"page\.md:4"):
        run_examples(page, tmp_path)
    assert not psutil.pid_exists(int((tmp_path / "folder" / "pid").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]+))?\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_runs_the_demo(tmp_path, source):
    def run(*command):
        environment = {name: v for name, v in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(
            list(map(str, command)), cwd=tmp_path, env=environment, text=True
        )

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    # The dependencies are borrowed. A folder named in a .pth file has its own ones ignored.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = "-q", "--no-deps", "--no-build-isolation"
    python, package = tmp_path / "env" / "bin" / "python", f"git+file://{ROOT}"
    if source == "wheel":
        run("git", "clone", "-q", ROOT, "clone")
        run(python, "-m", "pip", "wheel", *offline, "./clone")
        [package] = tmp_path.glob("offbeat-*.whl")
    run(python, "-m", "pip", "install", *offline, "--ignore-installed", package)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    result = json.loads(
        run(python.with_name("offbeat"), "train", "--config", "examples/demo/job.yaml", "--json")
    )
    assert result["return_mean"] > result["logged_return_mean"]
    assert result["mlflow_model_uri"] and (tmp_path / result["out"] / "report.html").exists()
    assert Path(
        run(python, "-c", "import offbeat; print(offbeat.__file__)").strip()
    ).is_relative_to(packages)
    for shipped in ("py.typed", "algos/networks.pyi", "learners/fast/kernels/product.h"):
        assert (packages / "offbeat" / shipped).exists()
