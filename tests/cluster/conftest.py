import subprocess
import sys

import pytest
import wheelhouse
from lab import CHECKOUT, Lab

pytest.register_assert_rewrite("expected")


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    return wheelhouse.fill(tmp_path_factory.mktemp("wheels"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory, wheels, data):
    lab = Lab(tmp_path_factory.mktemp("lab"), wheels)
    try:
        lab.open(data)
        yield lab
    finally:
        lab.close()


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, data):
    """The episodes of two seeds, run on this machine alone."""
    from expected import STUDY, episodes_in, options

    out = tmp_path_factory.mktemp("undisturbed")
    command = [sys.executable, STUDY, *options(0, 1), "--data", data, "--out", out]
    subprocess.run(command, cwd=CHECKOUT, check=True)
    episodes = episodes_in(out)
    assert len(set(episodes.values())) > 2  # equal accuracies would prove nothing at 100%
    return episodes
