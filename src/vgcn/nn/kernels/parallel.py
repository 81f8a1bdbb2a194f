"""Run a serial kernel in chunks, one on each of PyTorch's OpenMP threads.

Those threads spin-wait after each matrix product, so a second thread pool would compete with them
for cores. They enter the kernel from compiled code, since a GIL handoff costs as much as a small
kernel. Thread t always runs chunk t, so its rows are still in its cache from the previous
operation. If PyTorch's OpenMP library lacks the GNU entry points, as on Windows, a Python thread
pool is the fallback.

A kernel has the signature ``(chunk, start, stop, *arguments)``.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.extending import intrinsic

from vgcn._jit import compile_function, kernel
from vgcn._threads import map_on_shared_pool

MIN_ROWS_PER_CHUNK = 256  # Fewer rows take less time than starting another thread.
# Indices into a plan array: three OpenMP function addresses, an error flag, then the chunk bounds.
PARALLEL, THREAD_NUMBER, THREAD_COUNT, FAILED, BOUNDS = range(5)
POINTER = ir.IntType(8).as_pointer()
I32, I64 = ir.IntType(32), ir.IntType(64)


def count_chunks(row_count: int) -> int:
    """Return the number of chunks that `Parallel` splits ``row_count`` rows into."""
    return (
        1
        if row_count < MIN_ROWS_PER_CHUNK
        else min(torch.get_num_threads(), row_count // MIN_ROWS_PER_CHUNK)
    )


class Parallel:
    """A kernel decorator. ``chunk`` is less than `count_chunks` of the row or node count."""

    def __init__(self, function: Callable[..., None]) -> None:
        # Numba cannot cache a function that takes a kernel as an argument. So each kernel gets a
        # copy of `_launch_kernel` with the kernel's name, file and line, which are the cache key.
        source = function.__code__
        code = _launch_kernel.__code__.replace(
            co_filename=source.co_filename, co_firstlineno=source.co_firstlineno
        )
        body = compile_function(function, no_cpython_wrapper=True)
        namespace = {"_run_team": _run_team, "_kernel_body": body, "__name__": function.__module__}
        launch = FunctionType(code, namespace, function.__name__)
        launch.__qualname__ = function.__qualname__
        self._launch = kernel(launch, Path(__file__))

    def run_over_rows(self, row_count: int, *arguments: object) -> None:
        self._run_chunks([*_compute_split_points(row_count), row_count], arguments)

    def run_over_graphs(self, node_offsets: np.ndarray, *arguments: object) -> None:
        """Split at graph boundaries into chunks of about equal node count, and run the kernel."""
        stops = map(node_offsets.searchsorted, _compute_split_points(int(node_offsets[-1])))
        self._run_chunks([*stops, len(node_offsets) - 1], arguments)

    def _run_chunks(self, stops: list[int | np.intp], arguments: tuple[object, ...]) -> None:
        chunk_count, addresses = len(stops), _load_openmp_addresses()
        plan = np.array([*(addresses or (0, 0, 0)), 0, 0, *stops], np.int64)
        if chunk_count == 1 or addresses:
            self._launch(1 if chunk_count == 1 else torch.get_num_threads(), 0, plan, arguments)
        else:
            map_on_shared_pool(
                lambda i: self._launch(1, i, plan, arguments), range(chunk_count), chunk_count
            )
        if plan[FAILED]:
            raise RuntimeError(f"The kernel {self._launch.py_func.__name__} raised an exception.")


def _compute_split_points(row_count: int) -> list[int]:
    chunk_count = count_chunks(row_count)
    return [row_count * chunk // chunk_count for chunk in range(1, chunk_count)]


@cache
def _load_openmp_addresses() -> list[int | None] | None:
    """Return the addresses of the three OpenMP functions of a plan, or None if one is missing."""
    try:  # A symbol lookup in PyTorch's extension module also searches its dependencies.
        library = ctypes.CDLL(torch._C.__file__)
        names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
        return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]
    except AttributeError, OSError:
        return None


_kernel_body = None  # A placeholder. Each copy of `_launch_kernel` has its own globals.


def _launch_kernel(thread_count: int, chunk: int, plan: np.ndarray, arguments: tuple) -> None:
    _run_team(_kernel_body, thread_count, chunk, plan, arguments)


@intrinsic
def _run_team(
    _: object,
    body: types.Dispatcher,
    thread_count: types.Integer,
    chunk: types.Integer,
    plan: types.Array,
    arguments: types.BaseTuple,
) -> tuple:
    """Run all chunks on ``thread_count`` OpenMP threads, or only ``chunk`` if that count is 1."""
    argument_types = (types.int64,) * 3 + tuple(arguments)
    body.dispatcher.compile(argument_types)
    compiled = body.dispatcher.overloads[argument_types]

    def emit_chunk_call(
        context: BaseContext,
        builder: ir.IRBuilder,
        chunk: ir.Value,
        plan: ir.Value,
        arguments: ir.Value,
    ) -> None:
        bounds = [
            builder.load(builder.gep(plan, [builder.add(chunk, I64(BOUNDS + i))])) for i in (0, 1)
        ]
        values = [chunk, *bounds, *cgutils.unpack_tuple(builder, arguments)]
        status, _ = context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, values
        )
        with builder.if_then(status.is_error):
            builder.store(I64(1), builder.gep(plan, [I64(FAILED)]))

    def define_worker(context: BaseContext, module: ir.Module, packed: ir.Type) -> ir.Function:
        worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [POINTER]), "run_chunks")
        worker.linkage = "internal"
        builder = ir.IRBuilder(worker.append_basic_block())
        data = builder.load(builder.bitcast(worker.args[0], packed.as_pointer()))
        plan, length, arguments = cgutils.unpack_tuple(builder, data)
        # OpenMP may grant fewer threads than requested.
        first, step = (
            builder.sext(_call_openmp(builder, plan, slot, I32), I64)
            for slot in (THREAD_NUMBER, THREAD_COUNT)
        )
        chunk_count = builder.sub(length, I64(BOUNDS + 1))
        with cgutils.for_range_slice(builder, first, chunk_count, step) as (chunk, _):
            emit_chunk_call(context, builder, chunk, plan, arguments)
        builder.ret_void()
        return worker

    def generate_code(
        context: BaseContext,
        builder: ir.IRBuilder,
        _signature: object,
        values: tuple[ir.Value, ...],
    ) -> None:
        context.add_linking_libs([compiled.library])
        _, team_size, chunk_index, array, kernel_arguments = values
        array = context.make_array(plan)(context, builder, array)
        packed = cgutils.make_anonymous_struct(
            builder, [array.data, array.nitems, kernel_arguments]
        )
        data = builder.bitcast(cgutils.alloca_once_value(builder, packed), POINTER)
        worker = define_worker(context, builder.module, packed.type)
        with builder.if_else(builder.icmp_signed("==", team_size, I64(1))) as (serial, parallel):
            with serial:
                emit_chunk_call(context, builder, chunk_index, array.data, kernel_arguments)
            with parallel:
                team_size_i32 = builder.trunc(team_size, I32)
                _call_openmp(
                    builder,
                    array.data,
                    PARALLEL,
                    ir.VoidType(),
                    worker,
                    data,
                    team_size_i32,
                    I32(0),
                )

    return types.none(body, thread_count, chunk, plan, arguments), generate_code


def _call_openmp(
    builder: ir.IRBuilder, plan: ir.Value, slot: int, return_type: ir.Type, *values: ir.Value
) -> ir.Value:
    prototype = ir.FunctionType(return_type, [value.type for value in values])
    address = builder.load(builder.gep(plan, [I64(slot)]))
    return builder.call(builder.inttoptr(address, prototype.as_pointer()), values)
