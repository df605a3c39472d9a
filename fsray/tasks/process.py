"""Runs something in a process that ends in time and leaves no other behind, however fsray ends.

A guard process starts it, and kills all its descendants when it ends, when its time is up, or when
the caller's end of a pipe closes. The guard is the caller's grandchild, since Ray kills the
children of a worker that it ends.
"""

import ctypes
import gc
import json
import os
import re
import select
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import psutil

from fsray.errors import RunError, RunMemoryError, StageError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_NO_MEMORY = re.compile("MemoryError|out of memory|RESOURCE_EXHAUSTED", re.IGNORECASE)
_ASKED_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_guarded(
    start: Callable[[Sequence[int]], object],
    listeners: Sequence[Callable[[bytes], None]],
    timeout: float | None,
) -> tuple[int, float]:
    """Gives the exit status, negative for a signal, and the seconds.

    `start` runs in the new process, and gets a pipe to each listener. The first two are its
    standard output and error. A listener gets an empty chunk at the end.
    """
    readers, writers = zip(*(os.pipe() for _ in range(len(listeners) + 1)), strict=True)
    lifeline, held = os.pipe()

    def detach() -> None:
        os.setsid()
        gc.freeze()  # the caller's garbage is not for these processes to finalise
        for each in (held, *readers):
            os.close(each)
        os.waitpid(_fork(partial(_guard, start, writers, lifeline, timeout)), 0)

    child = _fork(detach)
    ending: list[bytes] = []
    try:
        for each in (lifeline, *writers):
            os.close(each)
        _forward(dict(zip(readers, [*listeners, ending.append], strict=True)))
    finally:
        for each in (held, *readers):
            os.close(each)
        with suppress(ChildProcessError):  # a Ray worker may have SIGCHLD ignored
            os.waitpid(child, 0)
    if not any(ending):
        raise StageError("The process that watched it was killed.")
    status, seconds = json.loads(b"".join(ending))
    if timeout and seconds >= timeout:
        raise RunError(f"It was stopped at the study's timeout of {timeout:g} s.")
    return status, seconds


def error_of_a_run(text: str) -> StageError:
    """A lack of memory may be the fault of other trials, so the run is tried again without them."""
    return (RunMemoryError if _NO_MEMORY.search(text) else RunError)(text)


def failure(status: int, last_words: str) -> StageError:
    """A signal that asks a process to stop is no fault of the run's, so a search waits for it."""
    said = f" Its last line of errors: {last_words}" if last_words else ""
    if status >= 0:
        return error_of_a_run(f"It ended with exit status {status}.{said}")
    kind = StageError if -status in _ASKED_TO_STOP else RunError
    return kind(f"It was ended by signal {-status} ({signal.strsignal(-status)}).{said}")


def _forward(listeners: dict[int, Callable[[bytes], None]]) -> None:
    poll = select.poll()
    for each in listeners:
        poll.register(each, select.POLLIN)
    while listeners:
        for each, _ in poll.poll():
            listeners[each](chunk := os.read(each, 2**16))
            if not chunk:
                poll.unregister(each)
                del listeners[each]


def _fork(work: Callable[[], object]) -> int:
    with warnings.catch_warnings(action="ignore"):  # of Ray's threads, whose locks no child uses
        pid = os.fork()
    if pid:
        return pid
    try:
        work()
        os._exit(0)
    except Exception:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)


def _guard(
    start: Callable[[Sequence[int]], object],
    writers: Sequence[int],
    lifeline: int,
    timeout: float | None,
) -> None:
    def run() -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        for number in _ASKED_TO_STOP:
            signal.signal(number, signal.SIG_DFL)
        os.close(writers[-1])
        os.dup2(writers[0], 1)
        os.dup2(writers[1], 2)
        start(writers[:-1])

    def end_in_time() -> None:
        poll = select.poll()
        poll.register(lifeline, select.POLLIN)
        poll.poll(timeout and min(timeout * 1000, 2**31 - 1))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in _ASKED_TO_STOP:  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that orphans stay its descendants
    began, pid = time.monotonic(), _fork(run)
    threading.Thread(target=end_in_time, daemon=True).start()
    while (ended := os.wait())[0] != pid:
        pass
    seconds = time.monotonic() - began
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # raises once none is left
            for each in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    each.kill()
    with suppress(BrokenPipeError):
        os.write(writers[-1], json.dumps([os.waitstatus_to_exitcode(ended[1]), seconds]).encode())


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value, 0, 0, 0)


_LIBC = ctypes.CDLL(None)
