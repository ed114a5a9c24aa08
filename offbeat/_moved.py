"""Released import paths, and where their modules are now. Both names give the same module."""

import sys
from collections import ChainMap
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From one package into another. `old:new` is a module that was renamed, or merged into another.
_MOVES = {
    (".", ".core."): "spaces spec scalers frozen environments settings documents plugins uris "
    "decoding:encodings",
    (".", ".learners.fast."): "kernels",
    (".kernels.", ".learners.fast.kernels."): "calls chain library pointwise",
    (".algos.", ".algos.nets."): "networks encoders layers distributions observation",
    (".algos.", ".algos.estimators."): "fqe behaviour folds",
    (".datasets.", ".datasets."): "report:inspection memory:logs",
    (".datasets.", ".datasets.columns."): "layout cells spellings vocabulary rows "
    "checked_table:rows decoding:decoder extensions:layout",
    (".datasets.", ".datasets.prepare."): "preparation staging buckets seams numbering "
    "reuse:buckets assembly tally:assembly sharding profiles:sharding magnitudes:sharding checks",
    (".datasets.", ".datasets.storage."): "places sources store manifest:store",
    (".datasets.", ".datasets.streaming."): "stream blocks mixture:blocks split ranking:blocks",
    (".datasets.readers.", ".datasets.readers."): "decoding:base",
    (".datasets.readers.", ".datasets.readers.textual."): "text compression csv csv_layout "
    "decimal_marks json json_rows json_columns",
    (".datasets.readers.", ".datasets.readers.binary."): "parquet parquet_footer:parquet "
    "parquet_peek:parquet arrow arrays npz hdf5 jpeg",
    (".datasets.readers.", ".datasets.readers.trees."): "array_layout",
    (".datasets.readers.", ".datasets.readers.dialects."): "d4rl d3rlpy reagent minari "
    "minari_arrow minari_hdf5 rllib_columns rllib_episodes rllib_json",
    (".cli.", ".cli."): "inspect:logs convert:logs record:logs sweep:train",
    (".runtime.", ".runtime."): "reaper:processes",
    (".evaluation.", ".evaluation."): "yardstick:evidence verdict:estimates behaviour:fitting "
    "sums:importance",
    (".learners.", ".learners."): "report:state",
    (".learners.", ".learners.feeding."): "feeds batches",
    (".learners.", ".learners.collectives."): "peers rendezvous shared_memory",
    (".learners.", ".learners.distributed."): "actors worker resources",
    (".learners.", ".learners.fast."): "graphs tracing recording program quick_calls exact_steps "
    "allocator",
    (".training.", ".training."): "stopping:progress",
    (".training.", ".training.config."): "job job_files extensions",
    (".training.", ".training.saving."): "checkpoints checkpointer:checkpoints resuming run_folder",
    (".training.", ".training.hooks."): "reporting facts:reporting measuring "
    "value_range:measuring profiling releasing",
    (".tracking.", ".tracking."): "progress_file:run_files mlflow_setup:tracker queue:helper",
    (".tracking.", ".tracking.sinks."): "mlflow_run mlflow_model mlflow_model_script "
    "tensorboard_events progress_import:tensorboard_events",
    (".tracking.", ".tracking.html."): "report charts",
    (".workflows.", ".workflows."): "cohort:scheduling",
}
MOVED = {
    f"offbeat{old}{name.partition(':')[0]}": f"offbeat{new}{name.rpartition(':')[2]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}


def current_name(name: str) -> str:
    """A "package.module:Name" that a run stored, as it would be written today."""
    module, colon, rest = name.partition(":")
    return MOVED.get(module, module) + colon + rest if colon else name


def formerly_here(*homes: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, for its former submodules and what it has given up to `homes`."""
    own = sys._getframe(1).f_globals

    def find(name: str) -> Any:
        if (submodule := f"{own['__name__']}.{name}") in MOVED:
            return import_module(submodule)
        if name == "__all__" or not name.startswith("_"):
            known = ChainMap(own, *(vars(import_module(home)) for home in homes))
            public = [each for each in known if not each.startswith("_")]
            if name in public or name == "__all__":
                return known.get(name, public)
        raise AttributeError(f"module {own['__name__']!r} has no attribute {name!r}")

    return find


class Redirect:
    """An import hook. The module that it loads is imported under its new name, and only once."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
