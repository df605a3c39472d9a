"""Lets today's keys take over the MLflow runs, searches and checkpoints of an upgraded store."""

import json
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fsray.settings import Dimension, Range
from fsray.store.files import Files
from fsray.store.keys import KEY, key_of
from fsray.store.migrations.format_1 import Json, former_training

REGISTER = "migrations/2.json"
_GRID_TAG = "fsray.grid."


def with_new_keys(text: str, keys: Mapping[str, str]) -> str:
    return KEY.sub(lambda old: keys.get(old[0], old[0]), text)


@dataclass(frozen=True)
class Takeover:
    """What an upgrade left for later. For a store that never had one, it does nothing."""

    keys: dict[str, str] = field(default_factory=dict)  # from old to new: stages, grids and arms
    searches: list[Json] = field(default_factory=list)
    checkpoints: list[str] = field(default_factory=list)  # the old keys of unfinished stages

    @classmethod
    def of(cls, files: Files) -> "Takeover":
        return cls(**json.loads(files.read(REGISTER) or b"{}"))

    def new_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """The tags that an MLflow run needs, to be found under today's keys."""
        if not self.keys:
            return {}
        new = {n: with_new_keys(e, self.keys) for n, e in tags.items() if n.startswith("fsray.")}
        grids = (name.removeprefix(_GRID_TAG) for name in tags if name.startswith(_GRID_TAG))
        new |= {_GRID_TAG + self.keys[grid]: "true" for grid in grids if grid in self.keys}
        return dict(new.items() - tags.items())

    def rename_stages_of_trials(self, optuna_file: Path) -> None:
        """Gives the stages that Optuna's trials name their new keys, in one transaction."""
        if not (self.searches and optuna_file.is_file()):
            return
        with closing(sqlite3.connect(optuna_file, timeout=60)) as database, database:
            database.create_function("new", 1, lambda text: with_new_keys(text, self.keys))
            database.execute(
                "UPDATE trial_user_attributes SET value_json = new(value_json) "
                "WHERE value_json != new(value_json)"
            )

    def search_key(
        self,
        method: str,
        space: Mapping[str, object],
        first: Sequence[Mapping[str, Any]],
        metrics: Sequence[str],
        prunes: bool,
        result_key: Callable[[Json], str | None],
    ) -> str | None:
        """The key of an old search of this space whose trials still hold, so that it can go on."""
        # Format 1's sampler did not see a failed trial, and kept proposing points like it.
        barred = ("FAIL", "WAITING") if prunes else ("FAIL", "WAITING", "PRUNED")
        for old in self.searches:
            trials, goals = old["trials"], old["goals"] or [{"metric": "accuracy"}]
            complete = [each for each in trials if each["state"] == "COMPLETE"]
            queued = (each["system_attrs"].get("fixed_params") for each in trials)
            if (
                complete
                and not any(each["state"] in barred for each in trials)
                and all(each["params"].keys() == space.keys() for each in trials)
                and old["method"] == method.replace(" ", "-")
                and _space(complete[0]) == space
                and list(filter(None, queued)) == list(first)
                and len(goals) == len(metrics)
                and all(map(_is_goal, metrics, goals))
                and all(result_key(e["params"]) in e["user_attrs"]["costs"] for e in complete)
            ):
                return str(old["key"])
        return None

    def resume_training(self, files: Files, key: str, description: Json) -> None:
        """Gives a stage that is yet to run the checkpoint that it had under its old key."""
        if description["kind"] not in ("pretrain", "adapt"):
            return
        if (old := key_of(former_training(description, self._old_keys))) in self.checkpoints:
            content = files.read(f"checkpoints/{old}") or b""
            if b'"epochs done"' in content:  # b4abf3c's lack it
                files.create(f"checkpoints/{key}", content)
                files.delete(f"checkpoints/{old}")

    @cached_property
    def _old_keys(self) -> dict[str, str]:
        return {new: old for old, new in self.keys.items()}


def _space(trial: Json) -> dict[str, Dimension]:
    forms = {key: json.loads(each)["attributes"] for key, each in trial["distributions"].items()}
    return {
        key: each.get("choices") or Range(each["low"], each["high"], log=each["log"])
        for key, each in forms.items()
    }


def _is_goal(name: str, goal: Json) -> bool:
    way = "max" if goal.get("is_raised", True) else "min"
    return name in (goal["metric"], f"{way}:{goal['metric']}")
