"""Building the C kernels for this processor, once, and switching them on."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from offbeat.algos.nets.layers import quick_chain
from offbeat.learners.fast.kernels.calls import in_use as in_use
from offbeat.learners.fast.kernels.chain import if_it_suits
from offbeat.learners.fast.kernels.descent import declare

logger = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_FLAGS = (
    "-O2",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fopenmp",
    "-pthread",
    "-shared",
    "-fPIC",
)
_INSTRUCTIONS = {"AVX2": ("-mavx2", "-mfma"), "AVX512": ("-mavx512f", "-mavx512dq", "-mfma")}


@contextmanager
def using(library: ctypes.CDLL | None) -> Iterator[None]:
    token, layers_token = in_use.set(library), quick_chain.set(if_it_suits if library else None)
    try:
        yield
    finally:
        in_use.reset(token)
        quick_chain.reset(layers_token)


def load() -> ctypes.CDLL | None:
    """The kernels, if this is Linux with AVX2 or better, and has a C compiler or a cached build."""
    instructions = torch.backends.cpu.get_cpu_capability()
    if platform.system() != "Linux" or instructions not in _INSTRUCTIONS:
        return None
    return build(instructions, os.environ.get("CC", "cc"))


@cache
def build(instructions: str, compiler: str) -> ctypes.CDLL | None:
    sources = sorted(_SOURCES.glob("*.[ch]"))
    command = [*shlex.split(compiler), *_FLAGS, *_INSTRUCTIONS[instructions]]
    recipe = [repr((command, platform.libc_ver())).encode(), *map(Path.read_bytes, sources)]
    name = f"{hashlib.sha256(b''.join(recipe)).hexdigest()[:16]}.so"
    # Not OFFBEAT_CACHE: others may write there, and this file is run.
    kept = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "offbeat-kernels"
    with suppress(OSError):
        return declare(ctypes.CDLL(str(kept / name)))
    with suppress(OSError):
        kept.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=kept if os.access(kept, os.W_OK) else None) as folder:
            built = Path(folder, name)
            command += [
                *(str(each) for each in sources if each.suffix == ".c"),
                "-lm",
                "-o",
                str(built),
            ]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
            library = declare(ctypes.CDLL(str(built)))
            with suppress(OSError), built.open("rb") as file:
                os.fsync(file.fileno())  # loading a file that a crash cut short would be fatal
                built.replace(kept / name)
            return library
    except (OSError, subprocess.SubprocessError) as error:
        cause = (getattr(error, "stderr", None) or str(error)).strip().partition("\n")[0]
        logger.warning("Training more slowly, since the C kernels cannot be built: %s", cause)
        return None
