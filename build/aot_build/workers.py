"""Runs each compilation in a forked process of its own.

The children inherit the imported DSL, which takes seconds to load, and leave no state behind, so
a cubin cannot depend on what was compiled before it. A compiler's crash is laid to its variant.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import wait

from .errors import BuildError


@dataclass(frozen=True)
class Task:
    name: str
    run: Callable[[], None]  # leaves its result in the cache


@dataclass(frozen=True)
class Outcome:
    name: str
    succeeded: bool
    seconds: float
    log: str  # all that the compiler printed


def run_tasks(tasks: Sequence[Task], jobs: int) -> Iterator[Outcome]:
    """Yields outcomes as they come. After a failure, only the running tasks are finished."""
    pending = deque(tasks)
    running: dict[int, _Worker] = {}
    try:
        while pending or running:
            while pending and len(running) < jobs:
                with _interrupts_deferred():
                    worker = _Worker(pending.popleft())
                    running[worker.process.sentinel] = worker
            ready = wait(list(running))
            for sentinel in [sentinel for sentinel in running if sentinel in ready]:
                outcome = running.pop(sentinel).finish()
                if not outcome.succeeded:
                    pending.clear()
                yield outcome
    finally:
        for worker in running.values():
            worker.process.kill()
            worker.finish()


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Python loses a Ctrl-C that lands in a fork hook. Workers stay deaf: the parent kills them."""
    received: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if received:
            signal.raise_signal(signal.SIGINT)


class _Worker:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._start = time.monotonic()
        self.process = multiprocessing.get_context("fork").Process(target=self._run)
        self.process.start()

    def finish(self) -> Outcome:
        self.process.join()
        with self._log:
            self._log.seek(0)
            log = self._log.read()
        status = self.process.exitcode or 0
        if status < 0:
            log += f"\nthe compiler died: {signal.strsignal(-status)}"
            log += ". If memory ran out, use fewer jobs." if -status == signal.SIGKILL else ""
        return Outcome(self._task.name, status == 0, time.monotonic() - self._start, log.strip())

    def _run(self) -> None:
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        sys.stdout = sys.stderr = self._log
        try:
            self._task.run()
        except BuildError as error:
            sys.exit(str(error))
        except Exception:
            sys.exit(traceback.format_exc())
