"""Numba kernel compilation and caching, and the SIMD vector type of the performance-critical kernels."""
