"""A disk cache of compiled kernels whose key covers all the source that is compiled into them.

Numba's own key covers only the file that defines a kernel. It misses a change to a helper or a constant from another
file, so that an upgrade would run the old machine code.
"""

import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

CONSTANT_TYPES = (int, float, str, tuple, np.ndarray, np.generic)
# These define the compiler's options, and the operators of `SimdVector`, which a kernel uses without naming them.
SHARED_SOURCES = tuple(Path(__file__).with_name(name) for name in ("compilation.py", "simd.py"))


class KernelCache(FunctionCache):
    """Numba's cache, with `hash_kernel_source` in the key of each entry."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return (*super()._index_key(signature, codegen), hash_kernel_source(self._py_func))


@functools.cache
def hash_kernel_source(function: Callable[..., Any]) -> str:
    """Hash the source files of `function` and its transitive compiled callees, and the constants that they read.

    Parameters
    ----------
    function
        The Python function of a kernel. Its module must be fully imported.
    """
    digest, functions = hashlib.sha256(b"".join(map(_hash_file, SHARED_SOURCES))), [function]
    for current in functions:  # The list grows as callees are found.
        digest.update(_hash_file(Path(inspect.getfile(current))))
        for name in _iterate_global_names(current.__code__):
            value = current.__globals__.get(name)
            if isinstance(value, CONSTANT_TYPES):
                digest.update(pickle.dumps(value))
            elif is_jitted(value) and (callee := inspect.unwrap(value)) not in functions:  # type: ignore[arg-type]
                functions.append(callee)
    return digest.hexdigest()


def _iterate_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_global_names(constant)


@functools.cache
def _hash_file(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
