"""The `rail-afterburner` command."""
