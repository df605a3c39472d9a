"""A machine's own copies of artifacts. Whatever is deleted here is fetched again."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fsray.host.paths import absolute
from fsray.store.keys import KEY

_RESERVE = 0.2  # of the disk
_IDLE_SECONDS = 3600  # a stage opens its inputs long before this


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("FSRAY_CACHE") or f"{home}/fsray")


def make_room(cache: Path) -> None:
    """While the disk is nearly full, drop the copies that have gone unused the longest."""

    def is_short() -> bool:
        disk = shutil.disk_usage(cache)
        return disk.free < _RESERVE * disk.total

    if not is_short():
        return
    copies = (each for each in cache.glob("artifacts/*/*/") if KEY.fullmatch(each.parent.name))
    used = {folder: folder.stat().st_mtime for folder in copies}
    for folder in sorted(used, key=used.__getitem__):
        if not is_short() or time.time() - used[folder] < _IDLE_SECONDS:
            return
        for file in folder.glob("*"):  # the folder stays, since a long attempt may own it
            with suppress(OSError):
                file.unlink()
