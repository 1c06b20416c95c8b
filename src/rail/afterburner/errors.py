"""Exceptions that the user can resolve, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A file, table, model or option is invalid. The message names the cause and the remedy."""


class WriteError(OSError):
    """An output cannot be written, for example because the disk is full. The message names the file and the cause."""


def find_closest_names(name: str, candidates: Iterable[str], max_count: int = 3, cutoff: float = 0.0) -> list[str]:
    """Return the candidates most similar to `name`, ignoring case, in descending order of similarity.

    Parameters
    ----------
    name
        The name to match.
    candidates
        The valid names.
    max_count
        The maximum number of names to return.
    cutoff
        The minimum `difflib` similarity ratio, from 0 to 1.
    """
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    return [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, max_count, cutoff)]


def format_name_list(names: Iterable[str], max_count: int = 200) -> str:
    """Format names as a comma-separated list for a message.

    Parameters
    ----------
    names
        The names to list.
    max_count
        The maximum number to list. The remainder is reported as a count.
    """
    name_list = list(names)
    return ", ".join(name_list[:max_count]) + (
        f" and {len(name_list) - max_count:,} more" if len(name_list) > max_count else ""
    )
