"""A cache of what was read from unchanged files. It can be deleted between commands."""

import hashlib
import json
import os
import shutil
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fsray.errors import InputError
from fsray.fewshot.data.parallel import map_blocks
from fsray.host.output import Reporter
from fsray.host.paths import fingerprint

T = TypeVar("T")

_BLOCK_SIZE = 256
_LOOK_UP = "SELECT key, text FROM memory WHERE key IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class Workspace:
    folder: Path
    report: Reporter = lambda _activity, _share: None

    def recall(
        self,
        activity: str,
        items: Sequence[T],
        keys: Iterable[str | None],
        compute: Callable[[Sequence[T]], list[str]],
        is_cacheable: Callable[[str], bool] = bool,
    ) -> list[str]:
        """A text for each item, computed only if none is remembered under its key.

        Each block is saved as it ends, so an interrupted pass goes on. A text is remembered only
        if it has a key and `is_cacheable`, which by default an empty one is not.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        path, keys = self.folder / "memory.sqlite", list(keys)
        try:
            with closing(sqlite3.connect(path, timeout=120)) as database:
                database.execute("PRAGMA synchronous = OFF")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS memory (key TEXT PRIMARY KEY, text TEXT)"
                )
                known = dict(database.execute(_LOOK_UP, (json.dumps(keys),)))
                texts = [known.get(key, "") for key in keys]
                unknown = [index for index, text in enumerate(texts) if not text]
                done = 0
                for block in map_blocks(compute, [items[index] for index in unknown], _BLOCK_SIZE):
                    indices, done = unknown[done : done + len(block)], done + len(block)
                    for index, text in zip(indices, block, strict=True):
                        texts[index] = text
                    kept = (i for i in indices if keys[i] and is_cacheable(texts[i]))
                    with database:
                        rows = [(keys[i], texts[i]) for i in kept]
                        database.executemany("INSERT OR REPLACE INTO memory VALUES (?, ?)", rows)
                    self.report(activity, done / len(unknown))
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"Cannot use the cache {path}: {error}. It is safe to delete."
            ) from error
        return texts

    def unpacked(self, source: Path, unpack: Callable[[Path], None], variant: str = "") -> Path:
        """The folder that `unpack` fills from `source`, once for each variant and state of it."""
        state = fingerprint(str(source))
        state = hashlib.sha256(os.fsencode(state + variant)).hexdigest() if variant else state
        folder = self.folder / "unpacked" / f"{source.name[:100]}-{state[:16]}"
        if folder.is_dir():
            return folder
        draft = folder.with_name(f".{uuid.uuid4().hex}")
        draft.mkdir(parents=True)
        try:
            unpack(draft)
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another process got there first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return folder
