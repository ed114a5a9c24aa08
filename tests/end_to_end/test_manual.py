"""What the manual promises a newcomer."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from benchmarks.support.servers import free_port
from tests.support import ROOT, child_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_tutorials_commands_work(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = child_environment(
        PATH=path, EXAMPLES=str(ROOT / "examples"), PORT=str(free_port()), no_proxy="127.0.0.1"
    )
    script = "".join(["trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n", *blocks])
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "choice.json").read_text())["verdict"] == "better"
    scored = pq.read_table(tmp_path / "scored.parquet").to_pandas()
    assert (scored[scored.segment == "student"].predicted_action == "coupon").mean() > 0.7
    assert json.loads((tmp_path / "decisions.jsonl").read_text())["segment"] == "student"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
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
