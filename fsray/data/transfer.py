"""Downloads one file: resumed where it stopped, and verified before it gets its name."""

import hashlib
import os
import time
from pathlib import Path

import requests

from fsray.data.workspace import Reporter
from fsray.errors import InputError

_ATTEMPTS = 4
_PAUSE_SECONDS = 1.0
_TIMEOUT_SECONDS = 60
_PASSING_TROUBLE = (
    requests.ConnectionError,
    requests.Timeout,
    requests.exceptions.ChunkedEncodingError,
)


def download(url: str, path: Path, md5: str | None, report: Reporter) -> None:
    """With FSRAY_MIRROR set, `https://HOST/PATH` is fetched from `MIRROR/HOST/PATH`."""
    if path.exists():
        return
    if mirror := os.environ.get("FSRAY_MIRROR"):
        url = f"{mirror.rstrip('/')}/{url.partition('://')[2]}"
    partial = path.with_name(f"{path.name}.partial")
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            _continue(url, partial, report)
            break
        except requests.RequestException as error:
            if attempt == _ATTEMPTS or not isinstance(error, _PASSING_TROUBLE):
                raise InputError(f"Downloading {url} failed: {error}.") from error
            time.sleep(_PAUSE_SECONDS * attempt)

    with partial.open("rb") as file:
        is_page = (
            file.read(200).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head"))
        )
        file.seek(0)
        differs = md5 is not None and hashlib.file_digest(file, "md5").hexdigest() != md5
    if is_page or differs:
        partial.unlink()
        what = "a web page, not the data" if is_page else "a file without the published checksum"
        raise InputError(f"{url} gave {what}.")
    partial.replace(path)


def _continue(url: str, partial: Path, report: Reporter) -> None:
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if have and response.status_code == requests.codes.range_not_satisfiable:
            if response.headers.get("Content-Range") != f"bytes */{have}":
                partial.unlink()
                _continue(url, partial, report)
            return
        response.raise_for_status()
        resumed = response.status_code == requests.codes.partial_content
        with partial.open("ab" if resumed else "wb") as file:
            total = file.tell() + int(response.headers.get("Content-Length", 0))
            for piece in response.iter_content(2**16):
                file.write(piece)
                report(f"Downloading {partial.stem}", file.tell() / max(total, file.tell()))
