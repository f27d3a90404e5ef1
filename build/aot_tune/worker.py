"""A child process for all work on the GPU, so that a kernel that faults or hangs ends only that."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Announce: TypeAlias = Callable[[int | None], None]  # says which candidate is running, if only one


class Lost(Exception):
    """A job failed, and took its process along."""

    def __init__(self, reason: str, candidate: int | None) -> None:
        super().__init__(reason)
        self.candidate = candidate


class Worker:
    """The parent must not have used CUDA, which does not survive a fork."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._child: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Callable[[Announce], T]) -> T:
        """`job` must pickle. Each announcement starts the timeout again."""
        _, pipe = self._child = self._child or _start()
        pipe.send(job)
        candidate = None
        while True:
            kind, value = self._receive(pipe)
            if kind == "announcement":
                candidate = value
            elif kind == "result":
                result: T = value
                return result
            else:
                self.stop()
                raise Lost(value, candidate)

    def stop(self) -> None:
        if self._child:
            process, pipe = self._child
            process.kill()
            process.join()
            pipe.close()
        self._child = None

    def _receive(self, pipe: Connection) -> tuple[str, Any]:
        if not pipe.poll(self._timeout):
            return "failure", f"no answer in {self._timeout:g} s"
        try:
            kind, value = pipe.recv()
        except (EOFError, ConnectionError):
            return "failure", "the process died"
        return kind, value


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("fork")
    own, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, own), daemon=True)
    process.start()
    theirs.close()
    return process, own


def _serve(pipe: Connection, parents: Connection) -> None:
    parents.close()  # or a killed parent would go unnoticed
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(("result", job(lambda candidate: pipe.send(("announcement", candidate)))))
        except Exception as error:
            pipe.send(("failure", traceback.format_exception_only(error)[0].partition("\n")[0]))
