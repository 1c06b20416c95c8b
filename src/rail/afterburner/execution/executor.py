"""The interface that distributes a survey's files among processes."""

from collections.abc import Callable, Sequence
from typing import Any


class Executor:
    """A serial executor, and the base class of the MPI and Dask executors.

    Attributes
    ----------
    is_root
        Whether this process is the root rank, which does the work that is not distributed.
    """

    is_root = True

    def get_local_tasks[Task](self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Return the tasks that are assigned to this rank.

        Parameters
        ----------
        tasks
            The tasks of all ranks.
        """
        return tasks

    def map[Task](self, function: Callable[[Any, Task], Any], shared: Any, tasks: Sequence[Task]) -> list[Any]:
        """Run all tasks, and return their results in task order after every rank has finished.

        Parameters
        ----------
        function
            Called as `function(shared, task)` for each task.
        shared
            The argument that is common to all tasks.
        tasks
            The tasks of all ranks.
        """
        local_results = {index: function(shared, tasks[index]) for index in self.get_local_tasks(range(len(tasks)))}
        self.wait_for_ranks()
        return [result for _, result in sorted(self.gather_dicts(local_results).items())]

    def broadcast_from_root(self, value: Any) -> Any:
        """Return the root rank's `value` on every rank.

        Parameters
        ----------
        value
            The object to broadcast. Ignored on the other ranks.
        """
        return value

    def gather_dicts(self, local_items: dict[Any, Any]) -> dict[Any, Any]:
        """Return the union of the dictionaries of all ranks.

        Parameters
        ----------
        local_items
            This rank's dictionary.
        """
        return local_items

    def wait_for_ranks(self) -> None:
        """Block until every rank has reached this barrier."""
