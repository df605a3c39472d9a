"""Stored work that cannot serve this study is done again under a key of its own.

The earlier artifact stays as it is, and so does every result that followed from it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache

from fsray.engine.stage import Node
from fsray.errors import counted, first_few
from fsray.parts.reads import READS, changed_among, file_state
from fsray.store.store import Store


@dataclass
class Repeats:
    store: Store
    timed_alone: bool
    _resolved: dict[Hashable, Node] = field(default_factory=dict)
    _state_of: Callable[[str], str] = field(default_factory=lambda: cache(file_state))
    _changed_files: set[str] = field(default_factory=set)

    def resolve(self, node: Node) -> Node:
        """The node, with a key of its own wherever the stored stage will not do.

        Equal nodes come back as one object, so that a key is computed once.
        """
        parents = {role: self.resolve(each) for role, each in node.parents.items()}
        request = node.stage, *parents.items()
        if (resolved := self._resolved.get(request)) is None:
            resolved = Node(node.stage, parents)
            while reason := self._fault(resolved):
                resolved = replace(resolved, repeat=f"{resolved.repeat} {reason}".strip())
            self._resolved[request] = resolved
        return resolved

    def notes(self) -> list[str]:
        notes = []
        if self.timed_alone:
            notes.append("Each stage had its device to itself while it was timed.")
        if count := len({node.key for node in self._resolved.values() if "alone" in node.repeat}):
            stages = counted(count, "stage")
            notes.append(f"Timed again: {stages} that had a shared device when stored.")
        if self._changed_files:
            files = first_few(sorted(self._changed_files))
            notes.append(f"Stored results are not used if they read another version of {files}.")
        return notes

    def _fault(self, node: Node) -> str | None:
        is_in_doubt = self.timed_alone or node.stage.reads_user_files
        if not (artifact := self.store.find(node.key) if is_in_doubt else None):
            return None
        if changed := changed_among(artifact.manifest.facts.get(READS, {}), self._state_of):
            self._changed_files.update(changed)
            return READS
        return "alone" if self.timed_alone and artifact.manifest.provenance.sharing > 1 else None
