"""Shared utilities: array types, options, threads, progress logging and point-estimate metrics."""
