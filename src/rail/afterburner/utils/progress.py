"""Progress logging to standard error."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

PROGRESS_INTERVAL_SECONDS = 3.0

log = logging.getLogger("rail.afterburner")


class _StageHandler(logging.StreamHandler):
    """The package's console handler. Its type distinguishes it from handlers that the user has added."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Return False if one of the user's handlers also writes the record to the console.

        Parameters
        ----------
        record
            The log record to test.
        """
        console_streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for handler in logger.handlers:
                is_console = isinstance(handler, logging.StreamHandler) and handler.stream in console_streams
                if (
                    is_console
                    and not isinstance(handler, _StageHandler)
                    and record.levelno >= handler.level
                    and handler.filter(record)
                ):
                    return False
            logger = logger.parent if logger.propagate else None
        return True


@contextlib.contextmanager
def enable_stage_logging(stage_name: str, progress: bool, level: int = logging.WARNING) -> Iterator[None]:
    """Write the package's log messages to standard error within the context.

    The user's handlers, and any level that the user set on the package's logger, are unchanged.

    Parameters
    ----------
    stage_name
        The prefix of each message.
    progress
        Whether to include INFO messages. Ignored if `level` is above WARNING.
    level
        The minimum logging level.
    """
    handler, outer_handlers = (
        _StageHandler(),
        [outer_handler for outer_handler in log.handlers if isinstance(outer_handler, _StageHandler)],
    )
    handler.setFormatter(logging.Formatter("[%(stage)s] %(message)s", defaults={"stage": stage_name}))
    handler.setLevel(min(level, logging.INFO) if progress and level <= logging.WARNING else level)
    overrides_level = log.level == logging.NOTSET and handler.level < log.getEffectiveLevel()
    for outer_handler in outer_handlers:  # Contexts nest: the command-line interface calls `predict`.
        log.removeHandler(outer_handler)
    log.addHandler(handler)
    if overrides_level:
        log.setLevel(handler.level)
    try:
        yield
    finally:
        log.removeHandler(handler)
        for outer_handler in outer_handlers:
            log.addHandler(outer_handler)
        if overrides_level:
            log.setLevel(logging.NOTSET)


@contextlib.contextmanager
def suppress_progress() -> Iterator[None]:
    """Suppress the package logger's messages below WARNING within the context."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    log.addFilter(is_warning)
    try:
        yield
    finally:
        log.removeFilter(is_warning)


class RowProgressLogger:
    """Logs the completed row count every `PROGRESS_INTERVAL_SECONDS`, and on completion.

    Parameters
    ----------
    total_row_count
        The number of rows to process.
    """

    def __init__(self, total_row_count: int) -> None:
        self.total_row_count = total_row_count
        self.start_time = self.last_report_time = time.monotonic()

    def update_progress(self, completed_row_count: int) -> None:
        """Log the progress if rows remain and `PROGRESS_INTERVAL_SECONDS` have elapsed since the last message.

        Parameters
        ----------
        completed_row_count
            The cumulative number of rows written.
        """
        if (
            completed_row_count < self.total_row_count
            and time.monotonic() - self.last_report_time > PROGRESS_INTERVAL_SECONDS
        ):
            self._log_progress(completed_row_count)

    def log_completion(self) -> None:
        """Log the total row count and the elapsed time."""
        self._log_progress(self.total_row_count)

    def _log_progress(self, completed_row_count: int) -> None:
        self.last_report_time = time.monotonic()
        log.info(
            "%s of %s galaxies in %.1f s",
            f"{completed_row_count:,}",
            f"{self.total_row_count:,}",
            self.last_report_time - self.start_time,
        )
