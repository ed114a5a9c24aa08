"""Ending a private Ray after its driver was killed.

The kernel ends the driver's own children, but Ray's agents outlive their node by a minute. So a
small process waits for the driver's end of a pipe to close, and ends whatever is left.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def start_reaper(leaders: Iterable[int]) -> subprocess.Popen[bytes]:
    """`leaders` are processes that each began a session. Kill the result to call it off."""
    return subprocess.Popen(
        [sys.executable, "-P", __file__, *map(str, leaders)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _reap(sessions: set[int]) -> None:
    leaders = {pid: psutil.Process(pid) for pid in sessions if psutil.pid_exists(pid)}
    sys.stdin.read()
    # A session's number is free for reuse once all its members have gone.
    ours = {pid for pid, was in leaders.items() if was.is_running() or not psutil.pid_exists(pid)}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in ours:
                process.kill()


if __name__ == "__main__":
    _reap(set(map(int, sys.argv[1:])))
