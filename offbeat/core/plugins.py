"""The user's own classes and functions, to and from names such as "package.module:Name"."""

import importlib.util
import pkgutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from offbeat.errors import SettingError, printable

# What this process has named, which covers classes that no import can reach.
_named: dict[str, Any] = {}
_sent_modules: set[str] = set()


def name_of(thing: Any) -> str:
    name = f"{thing.__module__}:{thing.__qualname__}"
    _named[name] = thing
    return name


def load(name: Any, base: type | None = None) -> Any:
    """What a name stands for, or the thing given. With `base`, it has to be a subclass of that."""
    found = (_named.get(name) or _imported(name)) if isinstance(name, str) else name
    if base is not None and not (isinstance(found, type) and issubclass(found, base)):
        raise SettingError((), f"{printable(str(name))} is no subclass of {base.__name__}.")
    return found


def refuse_shipped_code(name: str, folder: Path) -> None:
    """A stored file may name the user's modules, but never bring its own."""
    module = name.partition(":")[0]
    top, *inner = module.split(".")
    if name in _named or module in sys.modules:
        return
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    paths = [Path(place, *inner).resolve() for place in places if place]
    is_inside = any(path.is_relative_to(folder.resolve()) for path in paths)
    if is_inside or top in sys.stdlib_module_names or "__main__" in inner:
        raise SettingError(
            (),
            f"{printable(name)} is not imported for a stored policy. If you trust it, import it.",
        )


def send_with_tasks(*things: Any) -> None:
    """Have tasks carry these things' source with them, unless a package installed it.

    This does not import Ray, which is told when `start_ray` calls it again.
    """
    import cloudpickle

    installed = [Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")]
    for thing in things:
        top = str(getattr(thing, "__module__", "")).partition(".")[0]
        module = sys.modules.get(top)
        place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
        is_own = place and not any(Path(place).is_relative_to(each) for each in installed)
        if is_own and top not in ("offbeat", "__main__"):
            _sent_modules.add(top)
    for pickler in filter(None, (cloudpickle, sys.modules.get("ray.cloudpickle"))):
        for name in _sent_modules & sys.modules.keys():
            pickler.register_pickle_by_value(sys.modules[name])


def _imported(name: str) -> Any:
    if ":" not in name:
        raise SettingError((), f"name it as package.module:Name, not {printable(name)!r}.")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(
            (),
            f"{printable(name)} cannot be imported ({error}). Its module has to be installed, "
            "on PYTHONPATH or in the working folder.",
        ) from error
