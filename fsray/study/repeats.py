"""Stored work that cannot serve this study is done again under a key of its own.

The earlier artifact stays as it is, and so does every result that followed from it.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from fsray.errors import counted
from fsray.stages.stage import Task
from fsray.store.accuracies import SCORES_FILE
from fsray.store.store import Store
from fsray.study.carried_over import changes_global_values

_REASONS = {
    "alone": "Timed again: {} that had a shared device when stored.",
    "files": "Done again: {} stored without a file that is now needed.",
    "carried": (
        "Computed again, with all that follows: {} using a part of yours that changes a global "
        "value. In the stored results, that value could carry over from one stage to the next."
    ),
}


@dataclass
class Repeats:
    store: Store
    timed_alone: bool
    needs_scores: bool = False
    _resolved: dict[Hashable, Task] = field(default_factory=dict)

    def resolve(self, task: Task) -> Task:
        """The task itself, unless the store holds it or an ancestor in a form that will not do.

        Equal tasks come back as one object, so that a key is computed once.
        """
        is_scored = self.needs_scores and task.stage.kind == "evaluate"
        return self._resolve(task, SCORES_FILE if is_scored else None, task)

    def _resolve(self, task: Task, needed_file: str | None, end: Task) -> Task:
        needs = task.stage.needs
        parents = {
            role: self._resolve(each, needs.get(role), end) for role, each in task.parents.items()
        }
        request = task.stage, needed_file, *parents.items()
        if (resolved := self._resolved.get(request)) is None:
            resolved = self._as_stored(Task(task.stage, parents))
            while reason := self._fault(resolved, needed_file, end):
                resolved = replace(resolved, repeat=(*resolved.repeat, reason))
            self._resolved[request] = resolved
        return resolved

    def notes(self) -> list[str]:
        notes = ["Each stage had its device to itself while it was timed."] * self.timed_alone
        for reason, words in _REASONS.items():
            if count := len(
                {task.key for task in self._resolved.values() if reason in task.repeat}
            ):
                notes.append(words.format(counted(count, "stage")))
        return notes

    def _as_stored(self, task: Task) -> Task:
        """A notebook's part may be in the store under the digest that format 1 gave it."""
        if all(code.digest == code.former_digest for code in task.stage.own_code):
            return task
        former = replace(task, by_former_digests=True)
        return former if self.store.find(former.key) else task

    def _fault(self, task: Task, needed_file: str | None, end: Task) -> str | None:
        is_own = bool(task.stage.own_code)
        artifact = self.store.find(task.key) if needed_file or self.timed_alone or is_own else None
        if artifact is None:
            return None
        shared_values = is_own and not artifact.manifest.provenance.copied_parts
        if shared_values and changes_global_values(task.stage, end):
            return "carried"
        if self.timed_alone and artifact.manifest.provenance.sharing > 1:
            return "alone"
        return "files" if needed_file and needed_file not in artifact.manifest.checksums else None
