"""Bounded read-ahead, which overlaps the stages of a pipeline."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from itertools import islice


def prefetch[A, R](
    executor: Executor, function: Callable[[A], R], arguments: Iterable[A], depth: int
) -> Iterator[Future[R]]:
    """Yield a future of `function` for each argument, in order.

    The first `depth` calls start immediately. After that, `depth` calls are pending besides the
    one that was yielded last.
    """
    futures = (executor.submit(function, argument) for argument in arguments)
    pending = deque(islice(futures, depth))

    def iterate_futures() -> Iterator[Future[R]]:
        while True:
            pending.extend(islice(futures, 1))
            if not pending:
                return
            yield pending.popleft()

    return iterate_futures()
