"""Ending the processes of a Ray node that we started, even after its driver was killed.

The kernel ends the driver's own children, but Ray's agents outlive their node by a minute. So this
file also runs as a reaper, which waits for the driver's end of a pipe to close and ends the rest.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

_EXIT_WAIT_SECONDS = 3


def node_pids(node: Any) -> list[int]:
    """The processes that were started for the node itself, and still run."""
    members = (member.process for group in node.all_processes.values() for member in group)
    return [member.pid for member in members if member.poll() is None]


def node_processes(node: Any) -> list[psutil.Process]:
    """The node's own processes and all their descendants, as they are now."""
    found = []
    for pid in node_pids(node):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
    return found


def end_processes(processes: Iterable[psutil.Process]) -> None:
    """Workers and agents would notice that their node has gone, but only after a while."""
    left = list(processes)
    for process in left:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    while (left := list(filter(is_alive, left))) and time.monotonic() < deadline:
        time.sleep(0.02)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # An orphan stays a zombie until init collects it, which in a container may be never.
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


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
