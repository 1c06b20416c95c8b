"""Execution on multi-file surveys, and management of the output directory."""
