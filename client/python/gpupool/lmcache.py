"""gpupool's cache as LMCache's second level, by its adapter `native_plugin`."""

import contextlib
import dataclasses
import itertools
import logging
import os
import select
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpupool._cache import CacheBatch
from gpupool._engines import open_cache, scoped_keys
from gpupool._errors import Error
from gpupool._lmcache_layouts import PLAIN, Layout, layouts_of_this_call

__all__ = ["Connector"]

# A request's id, whether it succeeded, why not, and an answer for each key.
Completion: TypeAlias = tuple[int, bool, str, list[bool]]
Batch: TypeAlias = CacheBatch[list[bool]]

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Request:
    id: int
    key_count: int
    is_store: bool


def _stop(batch: Batch) -> None:
    """Returns once the batch no longer touches LMCache's memory."""
    batch.cancel()
    with contextlib.suppress(Error):
        batch.result()


class Connector:
    """LMCache makes one from its `adapter_params`, which docs/lmcache.md lists.

    A submit never waits. It gives an id that gets exactly one completion, even if it is refused.
    """

    def __init__(self, **settings: Any) -> None:
        self._client, self._cache = open_cache("LMCache", settings)
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        # By the batch's descriptor.
        self._running: dict[int, tuple[_Request, Batch]] = {}
        # The requests that never started, and a descriptor that is readable while there are any.
        self._refused: list[Completion] = []
        self._has_refused = os.eventfd(0)
        self._events = select.epoll()
        self._events.register(self._has_refused, select.EPOLLIN)
        self._known_layouts: set[Layout] = {PLAIN}
        self._last_logged = ""

    def event_fd(self) -> int:
        """It is readable while `drain_completions` has something to give."""
        return self._events.fileno()

    def submit_batch_set(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        return self._submit(
            len(keys), lambda: self._cache.put_async(self._scoped(keys), views), is_store=True
        )

    def submit_batch_get(self, keys: Sequence[str], views: Sequence[memoryview]) -> int:
        return self._submit(
            len(keys), lambda: self._cache.get_into_async(self._scoped(keys), views)
        )

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(len(keys), lambda: self._cache.contains_async(self._scoped(keys)))

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        """LMCache has no layout for these keys, so each goes in all that it has used so far."""

        def start() -> Batch:
            rounds = (scoped_keys(layout, keys) for layout in self._known_layouts)
            return self._cache.delete_async(itertools.chain.from_iterable(rounds))

        return self._submit(len(keys), start)

    def drain_completions(self) -> list[Completion]:
        with self._lock:
            if self._events.closed:
                return []
            completions, self._refused = self._refused, []
            for descriptor, _ in self._events.poll(0):
                if descriptor == self._has_refused:
                    os.eventfd_read(descriptor)
                else:
                    self._events.unregister(descriptor)
                    completions.append(self._complete(*self._running.pop(descriptor)))
            return completions

    def close(self) -> None:
        with self._lock:
            if self._events.closed:
                return
            self._events.close()
            os.close(self._has_refused)
            # The newest first, so that none starts when the one before it ends.
            while self._running:
                _, (_, batch) = self._running.popitem()
                _stop(batch)
            self._client.close()

    def _scoped(self, keys: Sequence[str]) -> list[bytes]:
        layouts = layouts_of_this_call(len(keys))
        self._known_layouts.update(layouts)
        scoped = []
        for layout, pairs in itertools.groupby(zip(layouts, keys, strict=True), lambda it: it[0]):
            scoped += scoped_keys(layout, (key for _, key in pairs))
        return scoped

    def _submit(self, key_count: int, start: Callable[[], Batch], is_store: bool = False) -> int:
        with self._lock:
            if self._events.closed:
                raise ValueError("the connector is closed")
            request = _Request(next(self._ids), key_count, is_store)
            try:
                self._watch(request, start())
            except (Error, OSError, TypeError, ValueError) as error:
                self._refused.append(self._fail(request, error))
                os.eventfd_write(self._has_refused, 1)
            return request.id

    def _watch(self, request: _Request, batch: Batch) -> None:
        try:
            self._events.register(batch.fileno(), select.EPOLLIN)
        except BaseException:
            _stop(batch)
            raise
        self._running[batch.fileno()] = request, batch

    def _complete(self, request: _Request, batch: Batch) -> Completion:
        try:
            results = batch.result()
        except Error as error:
            return self._fail(request, error)
        # A delete has a round of results for each layout.
        answers = [any(results[i :: request.key_count]) for i in range(request.key_count)]
        if request.is_store and not all(answers):
            return request.id, False, "the cache has no room, or a server is down", answers
        return request.id, True, "", answers

    def _fail(self, request: _Request, error: Exception) -> Completion:
        # LMCache drops the text of a completion, and a wrong token would fail every request.
        if str(error) != self._last_logged:
            self._last_logged = str(error)
            logger.error("gpupool: %s", error)
        return request.id, False, str(error), [False] * request.key_count
