"""Numba decorators, and validation of Numba's on-disk cache.

A kernel's callees must be in its own file or in `SHARED_SOURCES`, because only changes to those
files invalidate its cache. Kernels do not check bounds: their callers validate the arguments.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching, dispatcher, event, typing

from vgcn._gc import disable_gc

SHARED_SOURCES = [Path(__file__).with_name(name) for name in ("_jit.py", "_scan.py", "_simd.py")]
# These are called when the first kernel starts to compile, provided that it can be cached.
first_compile_callbacks: list[Callable[[], None]] = []


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT, a debugging aid: kernels with intrinsics cannot run as Python."""
    was_disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = 0
    try:
        yield
    finally:
        numba.config.DISABLE_JIT = was_disabled


def compile_function(function: Callable[..., object], **options: bool) -> dispatcher.Dispatcher:
    """Wrap `function` for lazy compilation by `numba.njit`, with additional `options`."""
    with _enable_jit():
        return numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def kernel(function: Callable[..., object], *includes: Path) -> dispatcher.Dispatcher:
    """Compile `function` on first use, cache it on disk and release the GIL while it runs.

    Arithmetic is strict IEEE. `includes` are additional source files that invalidate the cache.
    """
    compiled: Any = compile_function(function, nogil=True)  # The stubs omit `_cache`.
    # Skip caching if `function` has no source file or no cache directory is writeable.
    with suppress(OSError, RuntimeError):
        sources = [Path(function.__code__.co_filename), *SHARED_SOURCES, *includes]
        constants = {
            name: value
            for name, value in function.__globals__.items()
            if name.isupper() and isinstance(value, int | float)
        }
        fingerprint = list(map(_hash_file, sources)), constants, numba.config.BOUNDSCHECK
        compiled.enable_caching()
        with suppress(AttributeError):  # Use the plain cache if Numba renames these attributes.
            compiled._cache._cache_file = _ValidatedCache(compiled._cache._cache_file, fingerprint)
    return compiled


@cache
def _hash_file(path: Path) -> bytes:
    return blake2b(path.read_bytes(), digest_size=16).digest()


class _ValidatedCache:
    """A wrapper that stores and verifies the key and the source fingerprint of each cache entry.

    Numba's cache can return the wrong code in two cases. It tracks only a kernel's own file, and
    it persists across upgrades. It also takes no lock, so two processes can write different
    signatures to the same file name.
    """

    def __init__(self, cache_file: caching.IndexDataCacheFile, fingerprint: object) -> None:
        self._cache_file, self._fingerprint = cache_file, fingerprint
        self.flush = cache_file.flush

    def save(self, key: Hashable, code: object) -> None:
        self._cache_file.save(key, (key, self._fingerprint, code))

    def load(self, key: Hashable) -> object:
        entry = self._cache_file.load(key)
        return entry[2] if entry and entry[:2] == (key, self._fingerprint) else None


class _CompileListener(event.Listener):
    """A listener for compilation, which Numba reports under its lock and only on a cache miss."""

    def __init__(self) -> None:
        self._has_warned = False
        self._exit_stacks: list[ExitStack] = []  # One for each nested compilation.

    def on_start(self, compile_event: event.Event) -> None:
        self._exit_stacks.append(stack := ExitStack())
        compiled = compile_event.data["dispatcher"]
        if not (compiled.py_func.__module__ or "").startswith("vgcn."):
            return
        stack.enter_context(_enable_jit())
        stack.enter_context(disable_gc())
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("vgcn").warning(
                "vgcn is compiling the kernels that this job needs, which takes some seconds. %s",
                "Later runs reuse them."
                if compiled.stats.cache_path
                else "To cache them, set NUMBA_CACHE_DIR to a writeable directory.",
            )
            for callback in first_compile_callbacks if compiled.stats.cache_path else ():
                callback()

    def on_end(self, compile_event: event.Event) -> None:
        self._exit_stacks.pop().close()


event.register("numba:compile", _CompileListener())


def inline(function: Callable[..., object]) -> dispatcher.Dispatcher:
    """Inline `function` into each kernel that calls it. It cannot be called from Python."""
    return compile_function(function, forceinline=True, no_cpython_wrapper=True)


# The signature and code generator of an intrinsic, or None if it rejects the argument types.
type IntrinsicDefinition = tuple[typing.Signature, Callable[..., object]] | None
StaticInt = tuple[bool, ...]
MAX_STATIC_CHANNELS = 32  # Compile time grows with the length of a tuple.


@cache
def as_static_int(count: int) -> StaticInt:
    """Encode `count` as a tuple's length, a compile-time constant that lets Numba unroll loops."""
    return (False,) * count


@cache
def as_channel_count(count: int) -> StaticInt:
    """Like `as_static_int`, but all large counts share one compiled kernel, with rolled loops.

    A large count is the length of an array, so the kernel may only call `len` on the result.
    """
    if count <= MAX_STATIC_CHANNELS:
        return as_static_int(count)
    return cast(StaticInt, np.zeros(count, bool))
