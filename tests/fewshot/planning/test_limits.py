"""What is past a limit is refused by name, in a process whose memory and time are capped."""

import json
import subprocess
import sys

import pytest
from helpers import TINY, plan_for

from fsray.study.grid import Grid

CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from fsray import Claim, InputError, Range, Search, Study, register

@register.head
def mine(support, labels, query):
    return query[:, :3]

size, data, out, *cases = sys.argv[1:]
for case in cases:
    try:
        Study("large", presets={"demo": json.loads(size)}, **eval(case)).plan(data=data, out=out)
        print("It was planned.")
    except InputError as error:
        print(str(error).splitlines()[0])
"""
CASES = {
    "dict(axes={'seed': range(10**9)})": "seed is given more than 10,000 values",
    "dict(axes={'seed': range(10**4), 'train.epochs': range(1, 1001)})": (
        "The grid has 10,000,000 cells, and the limit is 200,000. Its values are 1,000 of "
        "train.epochs, 10,000 of seed"
    ),
    "dict(settings={'model.width': 2000})": "resnet10 with model.width=2000 has 4,",
    "dict(settings={'model.width': 10**9})": "model.width=1000000000 is above its limit of 4,096",
    "dict(settings={'method': 'gnn', 'gnn.width': 10**5})": "gnn.width=100000 is above",
    "dict(settings={'episodes': 10**9})": "episodes=1000000000 is above its limit of 100,000",
    "dict(settings={'train.epochs': 10**12})": "train.epochs=1000000000000 is above",
    "dict(settings={'queries': 10**5})": "ways × (shots + queries) is 300,006 images",
    "dict(settings={'queries': 10**4, 'episodes': 10**5})": "episodes × ways × (shots + queries)",
    "dict(settings={'method': 'mine', 'ways': 30_000, 'queries': 1})": "Too few classes in novel",
    "dict(search=Search({'train.epochs': range(1, 10**9)}))": "train.epochs is given more than",
    "dict(search=Search({'gnn.width': Range(4, 8000)}, scored_on='base'))": "gnn.width=8000 is",
    "dict(search=Search({'norm': ['bn', 'fn']}, trials=10**9))": "search.trials=1000000000: Input",
    "dict(claims=[Claim('', {'norm': 'fn'}, {'norm': 'bn'}, where={'seed': range(10**9)})])": (
        "seed is given more than"
    ),
}


@pytest.fixture(scope="module")
def answers(data, tmp_path_factory):
    words = [json.dumps(TINY), data, tmp_path_factory.mktemp("out"), *CASES]
    done = subprocess.run([sys.executable, "-c", CAPPED, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(CASES, done.stdout.splitlines(), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_a_size_past_its_limit_is_refused(case, answers):
    assert CASES[case] in answers[case]


def test_the_limits_themselves_are_allowed(data, tmp_path):
    assert plan_for(data, tmp_path, {"episodes": 100_000, "train.epochs": 1_000_000}).cells
    assert sum(1 for _ in Grid.of({"seed": range(10_000), "shots": range(1, 21)}).points()) == 2e5


def test_a_design_counts_its_own_cells_and_not_those_of_the_full_grid():
    keys = ["train.epochs", "head.epochs", "episodes", "queries", "adabn.epochs", "episodic.steps"]
    grid = Grid.of(dict.fromkeys(keys, range(1, 101))).around(dict.fromkeys(keys, 50))
    assert sum(1 for _ in grid.points()) == 1 + 6 * 99
