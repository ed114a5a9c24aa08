"""Preparing a small log in a second process, while this one imports torch.

The job then finds the store in the cache, or waits on its lock. Whatever goes wrong in that process
is passed over, since the job meets the same fault and reports it.
"""

import logging
import multiprocessing
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

_MOST_BYTES = 256 << 20  # a larger log may be worth starting Ray for
_LAST_SECONDS = 5


@contextmanager
def head_start(settings: Mapping[str, Any]) -> Iterator[None]:
    # Forking is safe only before torch and Arrow have started threads.
    if sys.platform != "linux" or {"torch", "pyarrow"} & sys.modules.keys():
        yield
        return
    child = multiprocessing.get_context("fork").Process(target=_prepare, args=[settings])
    child.start()
    try:
        yield
    finally:
        child.terminate()  # which lets it clear up
        child.join(_LAST_SECONDS)
        child.kill()


def _prepare(settings: Mapping[str, Any]) -> None:
    logging.disable()
    with suppress(BaseException):
        from offbeat.core.environments import EnvFacts
        from offbeat.datasets.cache import cache_root
        from offbeat.datasets.logs import open_log
        from offbeat.datasets.options import DataOptions
        from offbeat.datasets.storage.sources import list_files
        from offbeat.runtime.engines import Placement

        data = settings["data"]
        options = dict(data) if isinstance(data, Mapping) else {"source": data}
        source = options.pop("source")
        sources = [source] if isinstance(source, str) else source
        has_sql = options.get("derive") or options.get("where")  # whose warnings no store keeps
        is_remote = any("://" in each for each in (*sources, cache_root().name))
        is_repeat = settings.get("resume") or settings.get("increments") is not None
        if has_sql or is_remote or is_repeat or settings.get("engine") == "ray":
            return
        if 0 < sum(file.size for file in list_files(sources).files) <= _MOST_BYTES:
            env = EnvFacts.read(settings["env"]) if settings.get("env") else None
            open_log(sources, DataOptions(**options), env, placement=Placement("local"))
