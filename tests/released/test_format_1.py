"""What users have stored must stay valid. Never update a value here to make a change pass."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, draw_episodes, plan_for

from fsray import Study
from fsray.presets import DEMO
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

# Made by fsray: the manifests and episode results of `STORED`.
FORMAT_1 = Path(__file__).parents[1] / "stores" / "format1"
STORED = TINY | {
    "source": ["digits", "none"],
    "target": "stripes",
    "method": ["baseline", "adabn_fine_affine"],
}
KEYS = ["80ac536780e7b25b", "d47bc7956dc51a55", "6880bbf155b415fe", "979d08ffe10491a1"]
RUN_KEYS = ["41e3ebba81297192", "ecda7a842d33c540", "c80dc60330af0c4b", "817c4eabba37683d"]
ACCURACIES = [33.3333, 33.3333, 36.1111, 36.1111]


@pytest.fixture
def data(tmp_path):
    return write_stripes(tmp_path / "data")


def write_stripes(data):
    """Netpbm files have no encoder whose output could change between releases."""
    for label in range(3):
        folder = data / "stripes" / f"period{label}"
        folder.mkdir(parents=True)
        for number in range(10):
            pixels = bytes((i % (label + 2) * 60 + i * number) % 256 for i in range(64))
            (folder / f"{number}.pgm").write_bytes(b"P5 8 8 255\n" + pixels)
    return data


def test_keys_are_stable(data, tmp_path):
    assert [cell.task.key[:16] for cell in plan_for(data, tmp_path, STORED).cells] == KEYS


def test_episodes_are_stable():
    assert draw_episodes(np.arange(8).repeat(25)).support[4].tolist() == [
        187,
        199,
        141,
        138,
        47,
        30,
    ]


def test_a_format_1_study_opens_whole_and_keeps_its_runs(data, tmp_path):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    gained = {key: DEMO[key] for key in DEMO if key.startswith(("startup.", "episodic.", "gnn."))}
    results = Study("stored", presets={"demo": STORED | gained}).run(data=data, out=out)
    assert all(count["computed"] == 0 for count in results.summary["stages"].values())
    assert results.cells["accuracy"].tolist() == pytest.approx(ACCURACIES, abs=1e-4)
    client = MlflowClient(default_uri(out))
    keys = [client.get_run(run).data.tags["fsray.key"][:16] for run in results.cells["run_id"]]
    assert keys == RUN_KEYS
