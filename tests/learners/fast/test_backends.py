"""Eager torch defines what is correct, and every backend is held to it."""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache

import pytest

from offbeat import Callback, InputError, Sweep, TorchLearner, Trainer
from offbeat.algos import BC
from offbeat.algos.base import Loss
from offbeat.learners.fast.backends import Fast
from offbeat.learners.fast.checking import CHECK_PERIOD
from offbeat.learners.fast.kernels import library
from offbeat.learners.stack import LearnerStack
from offbeat.tracking.run_files import RunFiles
from tests.algos.toys import CASES, SPECS, InOrder, Wide, assert_states_close, random_batches, small
from tests.learners.fast.stand_in import capture_on_cpu
from tests.support import ROOT, child_environment, random_log, write_log

# Each with how far its sums may round otherwise.
BACKENDS = {
    "replayed": (Fast(trace=True), 0),
    "graph": (Fast(trace=False, capture=capture_on_cpu), 0),
    "kernels": (Fast(trace=False, kernels=library.load()), 1e-4),
    "auto": ("auto", 1e-4),
    "compiled": (Fast(compile_from=0), 1e-4),
}
COMPILING = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")]
EACH = [pytest.param(name, marks=COMPILING * (name == "compiled")) for name in BACKENDS]
MATRIX = [
    pytest.param(
        backend, name, space, marks=[pytest.mark.slow] * (space not in ("continuous", "masked"))
    )
    for backend in BACKENDS.keys() - {"compiled"}
    for name, space in [*CASES, ("wide", "continuous")]
]
MATRIX.sort(key=lambda case: case.values)
MATRIX += [pytest.param("compiled", n, "continuous", marks=COMPILING) for n in ("iql", "wide")]


def build(backend, algorithm, space="continuous", **options):
    backend = BACKENDS[backend][0] if backend in BACKENDS else backend
    return TorchLearner(algorithm, SPECS[space], backend=backend, total_updates=12, **options)


@cache
def trained(backend, name, space):
    learner = build(backend, Wide() if name == "wide" else small(name), space)
    report = learner.update_from_iterator(InOrder(random_batches(space, 6)), 12)
    return learner.get_state(), {key: v for key, v in report.items() if key.endswith("_loss")}


@pytest.mark.parametrize(("backend", "name", "space"), MATRIX)
def test_training_gives_the_eager_result(backend, name, space, caplog):
    (state, losses), (expected, eager) = (trained(each, name, space) for each in (backend, "eager"))
    tolerance = BACKENDS[backend][1]
    assert all("whole log" in each for each in caplog.messages)  # or it has fallen back
    assert losses == pytest.approx(eager, rel=tolerance, abs=tolerance / 10)
    # Adam turns the rounding in a gradient that should be 0 into a step of its whole rate.
    assert_states_close(
        state, expected, tolerance * (50 if space.startswith(("images", "cand")) else 1)
    )


@pytest.mark.parametrize("backend", EACH)
def test_a_learner_goes_on_alone_after_a_stack_has_moved_its_weights(backend):
    def state(backend):
        pair = [build(backend, small("iql"), seed=seed) for seed in (0, 1)]
        batches = InOrder(random_batches("continuous", 8))
        for learner in pair:
            learner.update_from_iterator(batches, 4)
        LearnerStack(pair).update_from_iterator(batches, 4)
        pair[1].update_from_iterator(batches, 4)
        return pair[1]

    found = state(backend)
    assert_states_close(found.get_state(), state("eager").get_state(), BACKENDS[backend][1])
    assert backend != "graph" or found.update.graphs.enabled


@dataclass(frozen=True, kw_only=True)
class Annealed(BC):
    hidden: tuple[int, ...] = (8,)
    scale: list[float] = field(default_factory=lambda: [1.0])

    def actor_loss(self, nets, batch, step):
        return Loss(self.scale[0] * super().actor_loss(nets, batch, step).per_row)


@pytest.mark.parametrize("backend", EACH)
def test_a_change_in_python_state_between_calls_counts_at_once(backend):
    learner, batches = build(backend, Annealed()), random_batches("continuous", 4)
    learner.update_from_iterator(batches, 20)
    learner.algorithm.scale[0] = 0.0
    assert learner.update_from_iterator(batches, 5)["actor_loss"] == 0


@pytest.mark.parametrize("backend", ["replayed", "graph"])
def test_a_change_within_a_call_is_noticed_within_the_period(backend):
    learner, [batch] = build(backend, Annealed()), random_batches("continuous", 1)

    def batches():
        yield from [batch] * (2 * CHECK_PERIOD + 10)
        learner.algorithm.scale[0] = float("nan")
        yield from [batch] * CHECK_PERIOD

    with pytest.raises(RuntimeError, match="diverged"):
        learner.update_from_iterator(batches())


def test_a_job_follows_a_coefficient_that_a_callback_changes_ever_so_little(make_job):
    class Anneal(Callback):
        def before_iteration(self, trainer):
            trainer.job.algo.scale[0] *= 1 - 1e-6

    def weights(out, **settings):
        job = make_job(out, algo=Annealed(), kernels=False, **settings)
        return Trainer(job, [Anneal()]).fit()["weights_sha256"]

    assert weights("auto") == weights("eager", backend="eager") == weights("untraced", trace=False)


class SilenceSeedOne(Callback):
    def after_result(self, trainer, result):
        object.__setattr__(trainer.job.algo, "scale", [float(trainer.job.seed != 1)])


def test_a_sweep_follows_a_change_to_one_members_settings(make_job, tmp_path):
    settings = make_job(algo=Annealed(), callbacks=[SilenceSeedOne]).to_dict()
    Sweep(**settings | {"grid": {"seed": [0, 1]}}).run()
    last = [files.progress()[-1]["actor_loss"] for files in RunFiles(tmp_path / "run").members()]
    assert last[0] != 0 == last[1]


def test_an_unknown_backend_is_refused():
    with pytest.raises(InputError, match="backend: it should be 'auto' or 'eager'"):
        build("fast", BC())


def run_script(script, *arguments, cwd):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_an_eager_sweep_and_a_loaded_policy_import_none_of_the_fast_path(tmp_path):
    log = write_log(tmp_path / "log.parquet", **random_log([3] * 150))
    script = """
import sys, offbeat
offbeat.Sweep(
    data=sys.argv[1], algo={"name": "iql", "hidden": [4]}, updates=4, out="sweep", backend="eager",
    grid={"seed": [0, 1]}, select={"fqe_updates": 4}, mlflow={"enabled": False},
).run()
offbeat.load_policy("sweep/000-iql").act([0, 0, 0])
print([name for name in sys.modules if name.startswith("offbeat.learners.fast")])
"""
    assert run_script(script, log, cwd=tmp_path).stdout == "[]\n"


def test_a_fast_path_that_cannot_be_imported_costs_a_warning(tmp_path):
    script = """
import torch._C._functorch as private
del private.is_legacy_batchedtensor
from offbeat.tracking.run_files import RunFiles
from tests.algos.toys import SPECS, random_batches, small
from offbeat import TorchLearner
for backend in ("auto", "eager"):
    learner = TorchLearner(small("iql"), SPECS["discrete"], backend=backend)
    learner.update_from_iterator(random_batches("discrete", 2), 3)
    print(learner.weights_sha256())
"""
    done = run_script(script, cwd=tmp_path)
    assert len(set(done.stdout.split())) == 1
    assert done.stderr.count("the fast path cannot be loaded") == 1


def test_no_private_name_of_torch_is_used_outside_the_fast_path():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|from torch\S* import (\w+, )*_[a-zA-Z]")
    texts = {file: file.read_text() for file in (ROOT / "offbeat").rglob("*.py")}
    # The reader of torch.save files only matches such names as text, and never imports torch.
    imports = re.compile(r"(import|from) torch\b")
    users = {file for file, text in texts.items() if private.search(text) and imports.search(text)}
    assert users
    assert {
        file for file in users if not file.is_relative_to(ROOT / "offbeat/learners/fast")
    } == set()
