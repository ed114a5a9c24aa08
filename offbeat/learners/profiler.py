"""A trace of a learner's kernels, for Perfetto or chrome://tracing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch


class Profiler:
    """While `is_on`, each call for updates replaces `trace`."""

    def __init__(self) -> None:
        self.is_on, self.trace = False, b""

    @contextmanager
    def stretch(self) -> Iterator[None]:
        if not self.is_on:
            yield
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints when it starts and stops
        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        with TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            self.trace = Path(folder, "trace.json").read_bytes()
