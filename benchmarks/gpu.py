"""Checks the CUDA path against the CPU's, and times it: python benchmarks/gpu.py [--data DIR]

It needs neither Ray, MLflow, Optuna nor easyfsl, and downloads nothing. `--device cpu` rehearses
it at toy size, where the ratios mean nothing. `--device pretend` also checks where tensors are.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

if not __package__:  # run as a file, perhaps with fsray not installed
    sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.bench import Bench
from benchmarks.gpu_items import FIRST_ITEMS, FULL, ITEMS, TOY, Size
from benchmarks.made_images import write_images
from benchmarks.rows import Row, run_and_report
from fsray.fewshot.models.precision import products_in
from fsray.host.allocation import allowed_cpus

_BUDGET_SECONDS = 540  # leaves the tenth minute for starting and clearing up


def rows_in_a_process(
    name: str, names: list[str], bench: Bench, device: str, size: Size, deadline: float
) -> Iterator[Row]:
    """A process can be stopped on time, and takes a broken CUDA context with it.

    An item may use twice its share of the time that is left.
    """
    waiting = names[names.index(name) :]
    share = min(2 * ITEMS[name].weight / sum(ITEMS[each].weight for each in waiting), 1)
    allowed = max(share * (deadline - time.monotonic()), 0)
    end = time.monotonic() + allowed
    # A fork starts sooner, but CUDA would fail in it if any import had touched the driver.
    context: Any = multiprocessing.get_context("spawn" if device == "cuda" else "forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_rows, args=(name, bench, device, size, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(end - time.monotonic(), 0)):
            message = receiver.recv()
            if message is None:
                return
            if not isinstance(message, Row):
                raise ChildProcessError(message)
            yield message
        raise TimeoutError(f"stopped after its {allowed:.0f} s")
    except EOFError:
        raise ChildProcessError("its process died") from None
    finally:
        assert process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its loaders' workers
        process.kill()
        process.join()


def _send_rows(name: str, bench: Bench, device: str, size: Size, sender: Connection) -> None:
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)  # for the loaders, as users have them
    try:
        bench = replace(bench, device=device_named(device))
        with products_in("fp32"):  # for the baselines too
            for row in ITEMS[name].rows(bench, size):
                sender.send(row)
    except Exception as error:
        traceback.print_exc()
        sender.send(f"{type(error).__name__}: {error}".partition("\n")[0])
    else:
        sender.send(None)


def device_named(name: str) -> torch.device:
    if name != "pretend":
        return torch.device(name)
    from benchmarks.pretend_device import pretend_device  # it needs a recent torch

    return pretend_device()


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(ITEMS)}")
    parser.add_argument("--device", choices=["cuda", "cpu", "pretend"], default="cuda")
    parser.add_argument("--data", type=Path, help="holds eurosat and cifar_fs; else none is read")
    parser.add_argument("--seconds", type=float, default=_BUDGET_SECONDS, help="the time budget")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where to write the table too")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(ITEMS)):
        parser.error(f"no item {', '.join(unknown)}. Choose from: {', '.join(ITEMS)}.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --device cpu rehearses the benchmark without one.")

    size = FULL if options.device == "cuda" else TOY
    multiprocessing.set_forkserver_preload(["benchmarks.gpu_items", "torch._dynamo"])
    with tempfile.TemporaryDirectory(prefix="fsray-bench-") as scratch:
        data = Path(scratch, "data")
        for name, shape in size.images.items():
            write_images(data / name, *shape)
        if options.data:
            for entry in options.data.absolute().iterdir():
                (data / entry.name).symlink_to(entry)
            size = size.on("cifar_fs", "eurosat")
        bench = Bench(data, Path(scratch), readers=allowed_cpus())
        names = [name for name in ITEMS if name in (options.names or FIRST_ITEMS)]
        how = names, bench, options.device, size, start + options.seconds
        items = {name: partial(rows_in_a_process, name, *how) for name in names}
        shown = torch.device("cuda" if options.device == "cuda" else "cpu")
        status = run_and_report(items, shown, options.out)
    sys.exit(status)


if __name__ == "__main__":
    main()
