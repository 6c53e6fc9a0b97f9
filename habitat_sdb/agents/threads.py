"""Running several jobs at once, while everything that touches the simulator stays in the calling thread.

Agents mostly wait for a model, so threads suffice. Renderers, and habitat-sim's OpenGL context, need one thread.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Jobs:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._requests: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self._serving = False
        self._lock = threading.RLock()

    def call(self, function: Callable[[], T]) -> T:
        """Returns the result of a function, which the thread that called `run` works out."""
        if not self._serving:
            # A lone job may have started threads of its own.
            with self._lock:
                return function()
        result = Future[T]()
        self._requests.put((function, result))
        return result.result()

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Returns once all jobs have ended, and then raises the first of `errors`. A lone job needs no thread."""
        if len(jobs) == 1:
            jobs[0]()
        else:
            self._serve(jobs)
        if self.errors:
            raise self.errors[0]

    def _serve(self, jobs: Sequence[Callable[[], None]]) -> None:
        self._serving = True
        for job in jobs:
            # A second Ctrl-C must not wait for an agent's answer.
            threading.Thread(target=self._work, args=(job,), daemon=True).start()
        running = len(jobs)
        while running:
            request = self._requests.get()
            if request is None:
                running -= 1
                continue
            function, result = request
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)
        self._serving = False

    def _work(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self.errors.append(error)
        finally:
            self._requests.put(None)
