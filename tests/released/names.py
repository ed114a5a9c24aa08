"""A release's public names and signatures, as plain data.

Usage, with the release's checkout first on PYTHONPATH: python tests/released/names.py > FILE
"""

import ast
import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path

# Importing these runs a program.
SCRIPTS = ("offbeat.__main__", "offbeat.tracking.sinks.mlflow_model_script")


def parameters(thing):
    """Each as [name, kind] or [name, kind, default]. None for what has no signature."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[each.name, each.kind.name, *_default(each.default)] for each in found]


def flags(command):
    """The flags and arguments of a click command."""
    return sorted(name for each in command.params for name in (*each.opts, *each.secondary_opts))


def _default(value):
    if value is inspect.Parameter.empty:
        return []
    return [repr(value) if isinstance(value, str | int | float | tuple | None) else "..."]


def _defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names = (each for each in ast.walk(target) if isinstance(each, ast.Name))
                yield from ((each.id, node) for each in names if isinstance(each.ctx, ast.Store))


def _entries(owner, body, prefix=""):
    for name, node in _defined(body):
        if (name.startswith("_") and name != "__call__") or not hasattr(owner, name):
            continue
        thing, is_code = getattr(owner, name), isinstance(node, ast.FunctionDef | ast.ClassDef)
        yield prefix + name, parameters(thing) if is_code else None
        if isinstance(node, ast.ClassDef):
            yield from _entries(thing, node.body, f"{name}.")


def listing():
    package = import_module("offbeat")
    walked = [each.name for each in pkgutil.walk_packages(package.__path__, "offbeat.")]
    modules = {}
    for module in (import_module(name) for name in ["offbeat", *walked] if name not in SCRIPTS):
        own = dict(_entries(module, ast.parse(Path(module.__file__).read_text()).body))
        modules[module.__name__] = dict.fromkeys(getattr(module, "__all__", ())) | own
    modules["offbeat.algos"] |= dict.fromkeys(
        kind.__name__ for kind in (package.algos.Algorithm, *package.algos.ALGORITHMS.values())
    )
    commands = import_module("offbeat.cli.main").cli.commands
    return modules, {name: flags(command) for name, command in commands.items()}


if __name__ == "__main__":
    modules, commands = listing()
    for module, names in modules.items():
        for name, signature in ({"__name__": None} | names).items():
            print(json.dumps([module, name, signature], separators=(",", ":")))
    for command, own in commands.items():
        print(json.dumps(["command", command, own], separators=(",", ":")))
