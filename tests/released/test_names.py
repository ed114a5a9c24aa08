"""Every public name, signature and flag of a release still resolves."""

import json
import subprocess
import sys
from collections import defaultdict
from functools import reduce
from importlib import import_module

import pytest

from offbeat._moved import MOVED
from offbeat.cli.main import cli
from tests.released.names import flags, parameters
from tests.support import FIXTURES, child_environment

RELEASED = defaultdict(dict)
for line in (FIXTURES / "released" / "names.jsonl").read_text().splitlines():
    owner, name, signature = json.loads(line)
    RELEASED[owner][name] = signature
COMMANDS = RELEASED.pop("command")


def breaks(old, new):
    """Why a call that suited the `old` parameters would not suit the `new` ones."""
    now = {name: (kind, default) for name, kind, *default in new}
    for name, kind, *default in old:
        if name not in now or now[name][0] != kind:
            yield f"{name} is gone, or is passed otherwise"
        elif default and now[name][1] != default:
            yield f"the default of {name} has changed"
    before, after = ([name for name, kind, *_ in each if "POS" in kind] for each in (old, new))
    if after[: len(before)] != before:
        yield "the positions have changed"
    for name in now.keys() - {name for name, *_ in old}:
        if not now[name][1] and not now[name][0].startswith("VAR"):
            yield f"{name} is new, and required"


@pytest.mark.parametrize("module", RELEASED)
def test_a_modules_names_resolve_and_take_the_same_calls(module):
    found = {}
    for name, old in RELEASED[module].items():
        thing = reduce(
            lambda at, part: getattr(at, part, ...), name.split("."), import_module(module)
        )
        if thing is ...:
            found[name] = ["it is gone"]
        elif old is not None and (causes := list(breaks(old, parameters(thing)))):
            found[name] = causes
    assert found == {}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    assert set(COMMANDS[command]) <= set(flags(cli.commands[command]))


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, False),
        (lambda a, b=2: 0, True),
        (lambda a, c=2, b=1: 0, True),
        (lambda a, *, b=1: 0, True),
        (lambda a, b=1, *, c: 0, True),
        (lambda a: 0, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(new, is_broken):
    assert any(breaks(parameters(lambda a, b=1: 0), parameters(new))) == is_broken


def test_an_old_path_gives_the_very_module():
    assert all(import_module(old) is import_module(MOVED[old]) for old in MOVED.keys() & RELEASED)


def test_old_paths_work_as_attributes_in_star_imports_and_in_pickles():
    script = """
import offbeat.algos, pickle
from offbeat.algos.distributions import *
print(offbeat.algos.networks.SquashedActor.__name__, offbeat.spec.DataSpec.__name__)
print(Mixture.__name__)
print(pickle.loads(b"coffbeat.spaces\\nDiscrete\\n.").__name__)
"""
    found = subprocess.check_output([sys.executable, "-c", script], env=child_environment())
    assert found.split() == [b"SquashedActor", b"DataSpec", b"Mixture", b"Discrete"]
