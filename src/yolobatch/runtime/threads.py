"""An ordered, multithreaded map with a bounded number of pending results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def map_concurrently[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int, start_thread: Callable[[], None] | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each of `items`, in order. Unlike `Executor.map`, reads only a few items ahead."""
    with ThreadPoolExecutor(threads, initializer=start_thread) as pool:
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
