"""Gives equal tasks one object, and times again what a `timed_alone` study cannot reuse."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from fsray.errors import counted
from fsray.stages.stage import Task
from fsray.store.store import Store


@dataclass
class Repeats:
    store: Store
    timed_alone: bool
    _resolved: dict[Hashable, Task] = field(default_factory=dict)

    def resolve(self, task: Task) -> Task:
        """The task, with a key of its own wherever the stored stage's time will not do.

        Equal tasks come back as one object, so that a key is computed once.
        """
        parents = {role: self.resolve(each) for role, each in task.parents.items()}
        request = task.stage, *parents.items()
        if (resolved := self._resolved.get(request)) is None:
            resolved = Task(task.stage, parents)
            while self.timed_alone and self._shared_its_device(resolved):
                resolved = replace(resolved, repeat=f"{resolved.repeat} alone".strip())
            self._resolved[request] = resolved
        return resolved

    def notes(self) -> list[str]:
        if not self.timed_alone:
            return []
        notes = ["Each stage had its device to itself while it was timed."]
        if count := len({task.key for task in self._resolved.values() if task.repeat}):
            stages = counted(count, "stage")
            notes.append(f"Timed again: {stages} that had a shared device when stored.")
        return notes

    def _shared_its_device(self, task: Task) -> bool:
        artifact = self.store.find(task.key)
        return artifact is not None and artifact.manifest.provenance.sharing > 1
