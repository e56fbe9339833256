"""Lazy Numba compilation with a disk cache, and the thread pool that runs kernels."""

import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbscan_db.errors import Error
from dbscan_db.progress import log

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]

_LAST_TESTED_NUMBA = 0, 68
"""The latest Numba version whose private cache API is known to work as `_create_cache_class` expects."""
_IMPORT_LOCK = threading.RLock()


class _LazyDispatcher:
    """A proxy that creates its Numba dispatcher on first use, since importing Numba is half of a command's startup time."""

    def __init__(self, factory: Callable[[Any], Any]) -> None:
        self._factory, self._dispatcher = factory, None

    @property
    def dispatcher(self) -> Any:
        """The Numba dispatcher, created on first access."""
        if self._dispatcher is None:
            with _IMPORT_LOCK:
                self._dispatcher = self._dispatcher or self._factory(_import_numba())
        return self._dispatcher

    @property
    def _numba_type_(self) -> Any:
        """The type that Numba infers for this object when one compiled function calls another."""
        return self.dispatcher._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher(*arguments)


def preload_numba() -> None:
    """Import Numba in a background thread while the caller waits for something else, such as its rows."""

    def import_with_lock() -> None:
        with _IMPORT_LOCK:
            _import_numba()

    if "numba" not in sys.modules:
        threading.Thread(target=import_with_lock).start()


@cache
def _import_numba() -> Any:
    """Import Numba, and register a listener that logs the first compilation."""
    import numba
    from numba.core import event

    class CompileListener(event.Listener):
        has_logged = False

        def on_start(self, start_event: Any) -> None:
            if not self.has_logged and start_event.data["dispatcher"].py_func.__module__.startswith(
                "dbscan_db"
            ):
                self.has_logged = True
                log.info("Compiling for this machine; this takes some seconds, once for each kind of run.")

        def on_end(self, end_event: Any) -> None:
            pass

    event.register("numba:compile", CompileListener())
    return numba


@cache
def _create_cache_class() -> type:
    """Return a subclass of Numba's function cache that loads without refreshing the target context."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    class Cache(FunctionCache):
        def load_overload(self, sig: Any, target_context: Any) -> Any:
            # numba would first import all that it could compile, and SciPy: half a second of each command.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)

    return Cache


@cache
def _compute_checksum(*files: Path) -> int:
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


@cache
def _find_source_files(module: str) -> frozenset[Path]:
    """Return the file of `module` and those of the kernel modules that it imports, transitively."""
    file = Path(sys.modules[module].__file__ or "")
    imported = re.findall(
        rf"^from {__package__}\b\.?(\w*) import (.*)", file.read_text("utf-8"), re.MULTILINE
    )
    names = [
        name
        for submodule, imported_names in imported
        for name in ([submodule] if submodule else imported_names.split(", "))
    ]
    return frozenset([file]).union(
        *(_find_source_files(f"{__package__}.{name.split()[0]}") for name in names)
    )


def jit_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use and cache it on disk. fastmath is off: distances must round as PostGIS's do."""
    return _LazyDispatcher(
        partial(_create_cached_dispatcher, function, options | {"nogil": True, "error_model": "numpy"})
    )


def _create_cached_dispatcher(function: Callable[..., Any], options: dict[str, Any], numba: Any) -> Any:
    # numba watches only the function's own file, and would keep stale functions and constants from others.
    # It names its cache files after the function, so a checksum of them all goes into the name.
    function.__qualname__ += f"_{_compute_checksum(*sorted(_find_source_files(function.__module__))):08x}"
    is_tested_version = tuple(numba.version_info[:2]) <= _LAST_TESTED_NUMBA
    with suppress(RuntimeError):  # neither the package nor the user's cache directory is writable
        dispatcher = numba.njit(cache=not is_tested_version, **options)(function)
        if is_tested_version:
            dispatcher._cache = _create_cache_class()(function)
        return dispatcher
    return numba.njit(**options)(function)


def jit_no_alloc(function: Callable[..., Any]) -> Any:
    """Compile a `function` that allocates nothing, without reference counting, which would dominate its time."""
    return jit_cached(function, _nrt=False)


def jit_internal(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a `function` that allocates nothing and is called only from other kernels."""
    options |= {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return _LazyDispatcher(lambda numba: numba.njit(**options)(function))


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile as `jit_internal` does, and inline: for a `function` so small that a call would cost more than its body."""
    return jit_internal(function, forceinline=True)


class ThreadPool:
    """A pool for concurrent tasks. Long tasks call `check_canceled`, so that an error or Ctrl-C stops them all.

    `check` raises if the run is canceled. `cancel` interrupts blocked tasks after one has failed.
    """

    def __init__(
        self,
        count: int | None = None,
        check: Callable[[], None] = lambda: None,
        cancel: Callable[[], None] = lambda: None,
    ) -> None:
        self.count = count or min(4, len(os.sched_getaffinity(0)) if _HAS_AFFINITY else os.cpu_count() or 1)
        self._check, self._cancel = check, cancel
        self._stopped = threading.Event()

    def add_timeout(self, timeout: timedelta | None) -> ThreadPool:
        """Return a pool whose `check_canceled` also raises `Error` once `timeout` has elapsed."""
        if timeout is None:
            return self
        deadline = time.monotonic() + timeout.total_seconds()

        def check() -> None:
            self.check_canceled()
            if time.monotonic() > deadline:
                raise Error(f"The run passed its `timeout` of {timeout}; allow it more time.")

        return ThreadPool(self.count, check, self._cancel)

    def check_canceled(self) -> None:
        """Raise if the run was canceled or another task has failed."""
        self._check()
        if self._stopped.is_set():
            raise InterruptedError

    def map[T, R](self, task: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Return `task(item)` for each of `items`, in order. The first exception cancels the other tasks and is raised."""
        items = list(items)
        if self.count == 1 or len(items) < 2:
            return [task(item) for item in items]
        with ThreadPoolExecutor(self.count) as pool:
            futures = [pool.submit(task, item) for item in items]
            try:
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            except BaseException:
                self._stopped.set()
                pool.shutdown(wait=False, cancel_futures=True)
                self._cancel()
                raise
        return [future.result() for future in futures]


_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
