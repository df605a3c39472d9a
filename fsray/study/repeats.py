"""Stored work that is sound, but cannot serve this study, is done again under a key of its own.

The earlier artifact stays as it is, and so does every result that followed from it.
"""

from dataclasses import dataclass, field, replace

from fsray.stages.stage import Task
from fsray.store.store import Store

_REASONS = {
    "alone": "shared their device when they were stored, and are timed again",
    "files": "were stored without a file that a later stage needs, and are done again for it",
}


@dataclass
class Repeats:
    store: Store
    timed_alone: bool
    _resolved: dict[tuple[str, str | None], Task] = field(default_factory=dict)

    def resolve(self, task: Task, needed_file: str | None = None) -> Task:
        """The task itself, unless the store holds it or an ancestor in a form that will not do."""
        request = task.key, needed_file
        if request not in self._resolved:
            parents = {
                role: self.resolve(parent, task.stage.needs.get(role))
                for role, parent in task.parents.items()
            }
            if any(parent.key != task.parents[role].key for role, parent in parents.items()):
                task = replace(task, parents=parents)
            while reason := self._fault(task, needed_file):
                task = replace(task, repeat=(*task.repeat, reason))
            self._resolved[request] = task
        return self._resolved[request]

    def notes(self) -> list[str]:
        notes = ["Each stage had its device to itself while it was timed."] * self.timed_alone
        for reason, words in _REASONS.items():
            if count := len(
                {task.key for task in self._resolved.values() if reason in task.repeat}
            ):
                notes.append(f"{count} stages {words}.")
        return notes

    def _fault(self, task: Task, needed_file: str | None) -> str | None:
        artifact = self.store.find(task.key) if needed_file or self.timed_alone else None
        if artifact is None:
            return None
        if self.timed_alone and artifact.manifest.provenance.sharing > 1:
            return "alone"
        return "files" if needed_file and needed_file not in artifact.manifest.checksums else None
