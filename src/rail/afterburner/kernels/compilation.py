"""Decorators that apply the package's Numba compiler options."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numba

from rail.afterburner.kernels.caching import KernelCache


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that is cached on disk, releases the GIL, and may reassociate sums to vectorise them.

    Kernels process one galaxy at a time, so the summation order does not depend on the chunk or the thread. They do not
    check bounds, so callers must validate shapes. They loop over elements and leave whole-array operations to their
    callers, because Numba takes up to a second to compile each array expression.

    Parameters
    ----------
    function
        The Python function to compile.
    """
    return _compile_with_cache(function, {"reassoc", "contract", "nsz"})


def compile_exact_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that vectorises across galaxies, without reassociation, so that all SIMD lanes round equally.

    Parameters
    ----------
    function
        The Python function to compile.
    """
    return _compile_with_cache(function, {"contract"})


def _compile_with_cache[Function: Callable[..., Any]](function: Function, fastmath: set[str]) -> Function:
    compiled = _create_njit_decorator(nogil=True, fastmath=fastmath)(function)
    # Numba raises RuntimeError if no cache directory is writable. Each process then recompiles the kernel.
    with contextlib.suppress(RuntimeError):
        compiled._cache = KernelCache(function)
    return cast(Function, compiled)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small function that is inlined into the kernels that call it.

    Parameters
    ----------
    function
        The Python function to compile. The result has no CPython wrapper and must not be called from Python.
    """
    return cast(Function, _create_njit_decorator(forceinline=True, no_cpython_wrapper=True)(function))


def _create_njit_decorator(**compiler_options: Any) -> Any:
    compiler_options |= {"error_model": "numpy", "no_cfunc_wrapper": True}  # No kernel is passed to C.
    return numba.njit(**compiler_options)
