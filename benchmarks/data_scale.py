"""How checking and decoding a data set grow with its size: python -m benchmarks.data_scale"""

import io
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from fsray.engine.execute import Order, execute
from fsray.engine.stage import Node
from fsray.fewshot.data.catalog import open_dataset
from fsray.fewshot.data.workspace import Workspace
from fsray.fewshot.stages.intake import Images
from fsray.store.store import Store

SIZES = (20_000, 200_000)
CLASSES = 100


def decode(images: str, out: Path) -> None:
    dataset = open_dataset(images, out, Workspace(out / "cache"))
    node = Node(Images(content=dataset.digest, side=96, dataset=dataset))
    execute(Order.of(node), Store(out / "store"), torch.device("cpu"))


def write_images(root: Path, count: int) -> None:
    """Distinct 64 px JPEGs, the size of EuroSAT's."""
    random = np.random.RandomState(0)
    for label in range(CLASSES):
        folder = root / f"class{label}"
        folder.mkdir(parents=True)
        content = io.BytesIO()
        pattern = Image.fromarray(random.randint(256, size=(16, 16, 3), dtype=np.uint8))
        pattern.resize((64, 64)).save(content, "JPEG", comment=b"#" * 8)
        for number in range(count // CLASSES):
            distinct = content.getvalue().replace(b"#" * 8, b"%08d" % number, 1)
            (folder / f"{number}.jpg").write_bytes(distinct)


def measure(*arguments: object) -> tuple[float, float, float]:
    """Seconds, cores in use, and the peak private gigabytes of a command and its children."""
    start, peak = time.perf_counter(), 0
    cpu_seconds: dict[int, float] = {}
    command = [sys.executable, *map(str, arguments)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(
                peak, sum(each.memory_info().rss - each.memory_info().shared for each in family)
            )
            cpu_seconds |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
        time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}")
    seconds = time.perf_counter() - start
    return seconds, sum(cpu_seconds.values()) / seconds, peak / 1e9


def main() -> None:
    if len(sys.argv) > 1:
        decode(sys.argv[1], Path(sys.argv[2]))
        return
    print("| Images | Work | Seconds | ms an image | Cores used | Peak private memory, GB |")
    print("|--:|---|--:|--:|--:|--:|")
    for count in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            images = Path(scratch, "images")
            write_images(images, count)
            check = ("-m", "fsray", "data", "check", images, "--out", Path(scratch, "check"))
            jobs = {
                "`fsray data check`": check,
                "the same again": check,
                "digest and decode to 96 px": (__file__, images, Path(scratch, "decode")),
            }
            for work, arguments in jobs.items():
                seconds, cores, memory = measure(*arguments)
                figures = (
                    f"{seconds:.1f} | {1000 * seconds / count:.2f} | {cores:.1f} | {memory:.2f}"
                )
                print(f"| {count:,} | {work} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
