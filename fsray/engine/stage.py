"""What a stage is, and how it gets its key."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from pydantic import Field, InstanceOf

from fsray.fewshot.methods.choice import Choice
from fsray.fewshot.stages.job import Job
from fsray.parts.code import Code
from fsray.settings import Settings
from fsray.store.keys import stage_key
from fsray.store.manifest import Work

# Of the code that steps share; a step's own is its `version`. Raise a number when a change alters
# what that code computes. The stages that use it, and those after them, get new keys; all other
# stored work stays valid.
CODE_VERSIONS = {
    "decode": 1,
    "pack": 1,
    "encoder": 1,
    "augment": 1,
    "sampling": 1,
    "variable_episodes": 1,
    "features": 1,
    "measure": 1,
    "on_batches": 1,
    "episodic": 1,
    "learners": 1,
    "linear_head": 1,
    "convex_heads": 1,
    "entropy_heads": 2,
    "tuned_heads": 1,
    "contrastive": 1,
    "prompts": 1,
    "all_classes": 2,
    "cross_validation": 1,
    "nested": 3,
}


@dataclass(frozen=True)
class Outcome:
    """What a stage reports besides the files it wrote."""

    work: Work = field(default_factory=Work)
    facts: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)


class Stage(Settings):
    """A stage's fields are hashed into its key, and are all that it knows of the study."""

    kind: ClassVar[str]
    uses: ClassVar[tuple[str, ...]]
    # A stage that reads the user's files or a model cache runs where the command was typed.
    runs_in_driver: ClassVar[bool] = False

    @abstractmethod
    def run(self, job: Job) -> Outcome:
        """Write the artifact's files into `job.folder`."""

    def effort(self, images: int) -> float:
        """A rough cost in forward passes, given the parent's image count. It orders the work."""
        return images

    @property
    def code(self) -> dict[str, int]:
        return {name: CODE_VERSIONS[name] for name in self.uses}

    @property
    def keyed_settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def own_code(self) -> tuple[Code, ...]:
        """That of the user's parts among its fields."""
        return tuple(code for _, each in self for code in getattr(each, "own_code", ()))

    @property
    def family(self) -> str:
        """Stages of one family go at about one pace for their effort."""
        return type(self).__name__


class StepStage(Stage):
    """Runs one step of a method, which brings its own settings and code to the key."""

    step: InstanceOf[Choice[Any]] = Field(exclude=True)

    @property
    def steps(self) -> list[Choice[Any]]:
        """With any that goes around it."""
        return [self.step]

    @property
    def code(self) -> dict[str, int]:
        own = {name: number for each in self.steps for name, number in each.versions.items()}
        shared = {name: CODE_VERSIONS[name] for each in self.steps for name in each.step.uses}
        return own | super().code | shared

    @property
    def keyed_settings(self) -> dict[str, Any]:
        return self.step.keyed_settings | super().keyed_settings

    @property
    def family(self) -> str:
        return " ".join([super().family, *(each.name for each in self.steps)])


@dataclass(frozen=True, eq=False)
class Node:
    """A stage and the nodes that it reads, by their role: one node of a study's graph."""

    stage: Stage
    parents: Mapping[str, "Node"] = field(default_factory=dict)
    repeat: str = ""  # why the work is done again beside what the store has

    @cached_property
    def key(self) -> str:
        return stage_key(self.description)

    @property
    def description(self) -> dict[str, Any]:
        repeat = {"repeat": self.repeat} if self.repeat else {}
        return {
            "kind": self.stage.kind,
            "code": self.stage.code,
            "settings": self.stage.keyed_settings | repeat,
            "parents": {role: parent.key for role, parent in self.parents.items()},
        }

    @cached_property
    def lineage(self) -> dict[str, "Node"]:
        """This node and all that it depends on, by key, parents first."""
        nodes: dict[str, Node] = {}
        for parent in self.parents.values():
            nodes |= parent.lineage
        return nodes | {self.key: self}
