"""Tables at one and ten times a usual size, and past limits: python benchmarks/table_scale.py"""

import itertools
import os
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

CAP_BYTES = 4 * 10**9  # of address space, for every command
REFUSED = 2

LIST = """
import sys
from pathlib import Path
from fsray.fewshot.data.layouts.detect import list_file
list_file(Path(sys.argv[1]), None)
"""

# Writes an input of that size into a folder, and gives Python's arguments for reading it.
Job = Callable[[Path, int], list[object]]


def table(path: Path, header: str, rows: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in itertools.chain([header], rows))
    return path


def compare(path: Path) -> list[object]:
    return ["-m", "fsray", "compare", path, "--by", "norm", "--baseline", "bn"]


def check(folder: Path) -> list[object]:
    return ["-m", "fsray", "data", "check", folder / "set", "--out", folder / "out"]


def runs(folder: Path, count: int) -> list[object]:
    draw = random.Random(0).uniform
    rows = (
        f"{norm},t{seed // 5},{seed},finished,{draw(40, 60):.4f}"
        for seed in range(count // 2)
        for norm in ("bn", "fn")
    )
    return compare(table(folder / "runs.csv", "norm,target,seed,status,accuracy", rows))


def episodes(folder: Path, count: int) -> list[object]:
    draw = random.Random(0).randrange
    cells = itertools.product(("bn", "fn"), range(count // 6000), range(5), range(600))
    rows = ("{},t{},{},{},{:.2f}".format(*cell, draw(76) / 0.75) for cell in cells)
    return compare(table(folder / "episodes.csv", "norm,target,seed,episode,accuracy", rows))


def wide_runs(folder: Path, count: int) -> list[object]:
    """A tracker's export, with a column for everything that was logged."""
    draw = random.Random(0).random
    header = ",".join(["norm,seed,accuracy", *(f"c{number}" for number in range(count - 3))])
    rows = (
        ",".join([norm, str(seed), *(f"{draw():.3f}" for _ in range(count - 2))])
        for norm, seed in itertools.product(("bn", "fn"), range(50))
    )
    return compare(table(folder / "runs.csv", header, rows))


def labels(folder: Path, count: int) -> list[object]:
    """A list from another machine, in which every class has the same file names."""
    names = [f"c{number // 100}/{number % 100}.jpg" for number in range(count)]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    rows = (f"D:/scans/{name},{name.partition('/')[0]}" for name in names)
    return ["-c", LIST, table(folder / "labels.csv", "path,label", rows)]


def many_bytes(folder: Path, count: int) -> list[object]:
    os.truncate(path := table(folder / "runs.csv", "norm,seed,accuracy", []), count)
    return compare(path)


def many_rows(folder: Path, count: int) -> list[object]:
    rows = itertools.repeat("bn,0,50", count)
    return compare(table(folder / "runs.csv", "norm,seed,accuracy", rows))


def many_columns(folder: Path, count: int) -> list[object]:
    header = ",".join(["norm,seed,accuracy", *(f"c{number}" for number in range(count - 3))])
    return compare(table(folder / "runs.csv", header, ["bn,0,50"]))


def deep_folders(folder: Path, count: int) -> list[object]:
    folder.joinpath("set", *"d" * count).mkdir(parents=True)
    return check(folder)


def long_image(folder: Path, count: int) -> list[object]:
    (folder / "set" / "class").mkdir(parents=True)
    (folder / "set" / "class" / "1.pgm").write_bytes(b"P5 1 %d 255\n" % count + bytes(count))
    return check(folder)


JOBS: list[tuple[str, Job, tuple[int, ...], int]] = [
    ("`fsray compare`, runs whose targets have seeds of their own", runs, (20_000, 200_000), 0),
    ("`fsray compare`, episodes", episodes, (600_000, 6_000_000), 0),
    ("`fsray compare`, columns of 100 runs", wide_runs, (300, 3000), 0),
    ("A label table, until its files are found", labels, (20_000, 200_000), 0),
    ("Refused: bytes", many_bytes, (10**10,), REFUSED),
    ("Refused: rows", many_rows, (25_000_000,), REFUSED),
    ("Refused: columns", many_columns, (1_000_000,), REFUSED),
    ("Refused: nested folders", deep_folders, (500,), REFUSED),
    ("Unreadable: an image's side", long_image, (10_000_000,), 1),
]


def measure(arguments: list[object], expected: int) -> tuple[float, float]:
    """CPU seconds and peak gigabytes of a whole command, its start included."""
    command = [sys.executable, *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) != expected:
        raise RuntimeError(f"{command} ended with status {code}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    print("| Work | Size | CPU seconds | Peak memory, GB |\n|---|--:|--:|--:|")
    for work, job, counts, expected in JOBS:
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                seconds, gigabytes = measure(job(Path(folder), count), expected)
            print(f"| {work} | {count:,} | {seconds:.1f} | {gigabytes:.2f} |", flush=True)


if __name__ == "__main__":
    main()
