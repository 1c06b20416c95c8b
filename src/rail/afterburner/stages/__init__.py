"""The adapter to RAIL and ceci."""
