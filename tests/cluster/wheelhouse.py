"""What the hosts install from, since they reach no registry.

A package that this environment has becomes a thin wheel: its real metadata and commands, and a
path to its files. So a node resolves and installs as it would anywhere, without copying gigabytes.
The few that only a node needs are real wheels, which `make test-cluster` downloads.
"""

import shutil
import sys
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

from packaging.utils import canonicalize_name, parse_wheel_filename

DOWNLOADED = Path(sys.prefix) / "node-wheels"


def fill(folder):
    assert DOWNLOADED.is_dir(), "Run these tests with `make test-cluster`."
    installed = {canonicalize_name(each.name) for each in metadata.distributions()}
    for name in installed - {"fsray"}:
        _write_thin_wheel(metadata.distribution(name), folder)
    for wheel in DOWNLOADED.glob("*.whl"):
        if parse_wheel_filename(wheel.name)[0] not in installed:
            shutil.copy(wheel, folder)
    return folder


def _write_thin_wheel(package, folder):
    name = canonicalize_name(package.name).replace("-", "_")
    stem = f"{name}-{package.version}"
    about = {
        "METADATA": package.read_text("METADATA") or package.read_text("PKG-INFO"),
        "entry_points.txt": package.read_text("entry_points.txt") or "",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files = {f"{stem}.dist-info/{file}": text for file, text in about.items()}
    files[f"thin_{name}.pth"] = f"{package.locate_file('')}\n"
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{file},,\n" for file in [*files, record])
    with ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
