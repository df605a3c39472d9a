"""Records the output folder that the imported fsray makes of the studies in mine.py.

To record a release, in its own environment: python tests/released/recording.py COMMIT.tar.xz
"""

import runpy
import shutil
import sys
import tarfile
from pathlib import Path

MINE = Path(__file__).with_name("mine.py")
MADE_IN = Path("/tmp/fsray-released")  # MLflow's database names the folder of its artifacts
OPTIONS = {"tuned": {"tune": 2}}  # by preset


def write_data(data):
    """Netpbm files have no encoder whose output could change between releases."""
    sizes = {"stripes": (3, 12, 60), "waves": (12, 20, 37), "bands": (4, 10, 91)}
    for name, (classes, images, step) in sizes.items():
        for label in range(classes):
            (folder := data / name / f"period{label:02}").mkdir(parents=True)
            for number in range(images):
                pixels = bytes(
                    (i % (label + 2) * step + i * number + step) % 256 for i in range(64)
                )
                (folder / f"{number:02}.pgm").write_bytes(b"P5 8 8 255\n" + pixels)
    return data


def stored_studies():
    found = runpy.run_path(str(MINE), run_name="mine")
    return {each.name: each for each in (found["study"], found["later"])}


def without_derived_files(entry):
    entry.uid = entry.gid = 0
    is_derived = entry.name.endswith((".png", ".pdf", ".html", "/cache", "/tables"))
    return None if is_derived else entry


def record(file):
    places = {"data": write_data(MADE_IN / "data"), "out": MADE_IN / "out"}
    for study in stored_studies().values():
        for preset in study.presets:
            assert study.run(preset, **places, **OPTIONS.get(preset, {}), in_process=True).finished
    with tarfile.open(file, "w:xz") as archive:
        archive.add(places["out"], "out", filter=without_derived_files)
    shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    record(Path(__file__).with_name(sys.argv[1]))
