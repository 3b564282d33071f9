"""A watchdog process that kills vLLM's processes when their parent exits, even after `kill -9`.

Orphaned vLLM processes would keep their GPU memory.
"""

import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import psutil


def start_watchdog(pids: Iterable[int | None]) -> subprocess.Popen[bytes]:
    """Start a process that kills `pids` and their descendants when its stdin closes."""
    # -P keeps this directory out of `sys.path`, where its modules could shadow the standard library.
    command = [sys.executable, "-P", __file__, *map(str, pids)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)


def _kill_processes_on_eof(pids: Iterable[int]) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)  # psutil detects pid reuse, so it never kills a later process
            processes += [process, *process.children(recursive=True)]
    sys.stdin.read()  # blocks until the parent closes the pipe or exits
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _kill_processes_on_eof(map(int, sys.argv[1:]))
