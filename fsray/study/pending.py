"""Which of a graph's tasks a run has to do."""

from collections.abc import Collection, Mapping

from fsray.engine.stage import Task
from fsray.store.store import Store


def find_pending(
    tasks: Mapping[str, Task], results: Collection[str], store: Store
) -> tuple[dict[str, Task], list[str]]:
    """The tasks to run, and the keys of those among them that are damaged in the store.

    Whatever follows a pending task is pending too: training again on other hardware gives other
    weights. Checksums cost a full read, so only what the run will open is verified.
    """
    found = store.find_all(tasks)
    pending: dict[str, Task] = {}
    verified: set[str] = set()
    damaged: list[str] = []
    while True:
        for key, task in tasks.items():
            parents = {role: parent.key for role, parent in task.parents.items()}
            if (
                key not in found
                or found[key].manifest.is_partial
                or not pending.keys().isdisjoint(parents.values())
                or not found[key].was_made_from(
                    {role: found[each] for role, each in parents.items()}
                )
            ):
                pending[key] = task
        inputs = {parent.key for task in pending.values() for parent in task.parents.values()}
        to_verify = list(((inputs | set(results)) & found.keys()) - verified)
        verified.update(to_verify)
        intact = store.files.map(store.is_intact, [found[key] for key in to_verify])
        newly_damaged = [key for key, is_so in zip(to_verify, intact, strict=True) if not is_so]
        if not newly_damaged:
            return {key: task for key, task in tasks.items() if key in pending}, damaged
        damaged += newly_damaged
        for key in newly_damaged:
            del found[key]
