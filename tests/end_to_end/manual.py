"""Run the examples on a page of the manual, as a reader would.

The page's `sh` and `python` blocks run in order, in a folder that holds only a copy of `examples/`.
One shell and one Python last for the whole page, so each keeps its variables. A block whose first
line is `# NAME.yaml` or `# NAME.py` is written to that file instead, and one that stands just
under `<!-- not run: REASON -->` is left out. A server listens on `$PORT`.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.support.servers import free_port
from tests.support import ROOT, child_environment

SECONDS_FOR_A_BLOCK = 600
FENCED = re.compile(
    r"^(?P<excuse> *<!-- not run: .+ -->\n)? *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)

# Each interpreter reads the paths of scripts from its input, and deletes a script that succeeds.
SHELL = """
trap 'trap "" TERM; kill 0; wait' EXIT
while read -r _script; do source "$_script" < /dev/null; rm "$_script"; done
"""
PYTHON = """
def _run_scripts():
    import pathlib, sys
    for line in sys.stdin:
        script = pathlib.Path(line.strip())
        exec(compile(script.read_text(), script, "exec"), globals())
        script.unlink()
_run_scripts()
"""
INTERPRETERS = {
    "sh": ["bash", "-e", "-o", "pipefail", "-c", SHELL],
    "python": [sys.executable, "-u", "-c", PYTHON],
}


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    code: str
    excused: bool

    @property
    def file_name(self):
        named = re.match(r"# ([\w-]+\.(yaml|py))\n", self.code)
        return named and named[1]

    @property
    def runs(self):
        return self.language in INTERPRETERS and not self.excused and not self.file_name


def blocks_of(text):
    return [
        Block(
            line=text.count("\n", 0, match.start("code")),
            language=match["language"],
            code=textwrap.dedent(match["code"]),
            excused=bool(match["excuse"]),
        )
        for match in FENCED.finditer(text)
    ]


def prose_of(page):
    return FENCED.sub("", page.read_text())


def run_examples(page, scratch):
    """Fail at the first block that fails. Returns the folder in which the examples ran."""
    folder, output = scratch / "folder", scratch / "output.txt"
    shutil.copytree(ROOT / "examples", folder / "examples")
    environment = _readers_environment()
    with ExitStack() as stack:
        log = stack.enter_context(output.open("a"))
        interpreters = {
            language: stack.enter_context(_started(command, folder, environment, log))
            for language, command in INTERPRETERS.items()
        }
        for block in blocks_of(page.read_text()):
            if block.file_name:
                (folder / block.file_name).write_text(block.code)
            elif block.runs:
                log.truncate(0)
                script = scratch / f"{page.name}.{block.language}"
                script.write_text("\n" * block.line + block.code)  # errors give the page's lines
                if not _succeeds(interpreters[block.language], script):
                    pytest.fail(
                        f"The block at {page.name}:{block.line} failed or hung:\n\n"
                        f"{block.code}\n{output.read_text()[-5000:]}",
                        pytrace=False,
                    )
    return folder


def _readers_environment():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = child_environment(PATH=path, PORT=str(free_port()), no_proxy="127.0.0.1")
    environment.pop("MLFLOW_TRACKING_URI", None)
    return environment


@contextmanager
def _started(command, folder, environment, log):
    """An interpreter in a process group of its own, which ends with all that it started."""
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        text=True,
        process_group=0,
    )
    try:
        yield process
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _succeeds(interpreter, script):
    print(script, file=interpreter.stdin, flush=True)
    deadline = time.monotonic() + SECONDS_FOR_A_BLOCK
    while script.exists() and interpreter.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
    return not script.exists()
