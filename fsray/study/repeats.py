"""Stored work that is sound, but cannot serve this study, is done again under a key of its own.

The earlier artifact stays as it is, and so does every result that followed from it.
"""

from collections.abc import Hashable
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
    _resolved: dict[Hashable, Task] = field(default_factory=dict)

    def resolve(self, task: Task, needed_file: str | None = None) -> Task:
        """The task itself, unless the store holds it or an ancestor in a form that will not do.

        Equal tasks come back as one object, so that a key is computed once.
        """
        needs = task.stage.needs
        parents = {role: self.resolve(each, needs.get(role)) for role, each in task.parents.items()}
        request = task.stage, needed_file, *parents.items()
        if (resolved := self._resolved.get(request)) is None:
            resolved = Task(task.stage, parents)
            while reason := self._fault(resolved, needed_file):
                resolved = replace(resolved, repeat=(*resolved.repeat, reason))
            self._resolved[request] = resolved
        return resolved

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
