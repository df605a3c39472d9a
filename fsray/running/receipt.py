"""What a finished study's files and MLflow runs were made from.

Drawing the report and opening MLflow take most of the time of a run that has nothing to compute.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from fsray.host.paths import fingerprint
from fsray.results.folder import written_files
from fsray.results.replacement import holding
from fsray.store.disk import replacing
from fsray.store.keys import key_of
from fsray.tracking.addresses import database_state, experiment_prefix
from fsray.tracking.link import Link

_FILE = ".receipt"
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Receipt:
    state: str
    database: str | None
    run_ids: dict[str, str]

    def covers(self, link: Link) -> bool:
        """Whether MLflow is known to be as it was left."""
        return self.database is not None and self.database == database_state(link.uri)


_JSON = TypeAdapter(Receipt)


def write_receipt(folder: Path, sources: Iterable[str], link: Link) -> None:
    receipt = Receipt(_state(folder, sources), database_state(link.uri), link.run_ids)
    with replacing(folder / _FILE) as draft:
        draft.write_bytes(_JSON.dump_json(receipt))


def read_receipt(folder: Path, sources: Iterable[str]) -> Receipt | None:
    """None if the sources, the files or fsray itself have changed since."""
    with suppress(OSError, ValueError), holding(folder):
        receipt = _JSON.validate_json((folder / _FILE).read_bytes())
        return receipt if receipt.state == _state(folder, sources) else None
    return None


def _state(folder: Path, sources: Iterable[str]) -> str:
    code = sorted(path for end in ("py", "jinja", "js") for path in _PACKAGE.rglob(f"*.{end}"))
    files = [fingerprint(str(path)) for path in (*code, *written_files(folder))]
    return key_of([files, sorted(sources), experiment_prefix()])
