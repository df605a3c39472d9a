"""A user's step that cannot work is refused at planning."""

import runpy
import textwrap

import pytest
from helpers import (
    plan_for,
)

from fsray import InputError

LOSS = "F.cross_entropy(m(x), y)"
FAULTS = [
    ("training", "def part(model, images): ...", r"a training takes \(model, images, labels\)"),
    ("training", "def part(m, x, y): return m(x)", r"loss must be one number, and is \[16, 6\]"),
    ("training", "def part(m, x, y): m(x)", "loss must be one number, and is a NoneType"),
    ("training", f"def part(m, x, y): return {LOSS}.item()", "a loss that has a gradient"),
    ("training", f"def part(m, x, y): return {{'ce': {LOSS}}}", "under the name 'loss'"),
    ("training", f"def part(m, x, y): return {{'loss': {LOSS}, 'a b': 1}}", "as 'a b'"),
    ("training", f"def part(m, x, y): return {LOSS} / 0", "not finite"),
    ("training", "def part(m, x, y): return m(x[0])", r"fails on 16 made-up .*faulty.py, line 4"),
    ("training", "def part(m, x, y): raise SystemExit", "fails on 16 made-up images: SystemExit"),
    (
        "training",
        f"def part(m, x, y): return {LOSS} * R.random()\nR = __import__('random').Random(0)",
        "it gives other weights",
    ),
    (
        "training",
        f"""
        class part(fsray.Training):
            def __call__(self, m, x, y):
                self.late = nn.Linear(2, 2)
                return {LOSS}
        """,
        r"self.late is made while it trains.* in setup\(\)",
    ),
    (
        "training",
        """
        class part(fsray.Training):
            def setup(self, m):
                m.encoder.network.stem.append(nn.Tanh())
        """,
        "changes the encoder's layers",
    ),
    (
        "training",
        f"class part:\n    views = 2\n    def __call__(self, m, x, y): return {LOSS}",
        "its views only if it is derived from fsray.Training",
    ),
    ("training", "class part(fsray.Training):\n    progress: float = 1.0", "the name progress"),
    ("training", "class part(fsray.Training):\n    rate: float", "needs a default"),
    (
        "training",
        "class part(Old):\n    rate: float = 1.0",
        "take the place of its parent's __init__",
    ),
    ("training", "class part(fsray.Adaptation): ...", "another kind of step"),
    ("training", "class part(fsray.Learner): ...", r"needs a method head\(shape\)"),
    (
        "training",
        """
        class part(fsray.Learner):
            def head(self, shape):
                return Centred()
        class Centred(nn.Module):
            def forward(self, support, query):
                return (query - query.mean(0)) @ support.mean(1).T
        """,
        "depend on the other queries",
    ),
    ("adaptation", "def part(encoder): ...", r"an adaptation takes \(encoder, batches\) or"),
    ("adaptation", "def part(e, b): return nn.Sequential(e)", "and returns another"),
    ("adaptation", "def part(e, b): e.network = nn.Flatten()", "changes the encoder's layers"),
    ("adaptation", "def part(e, b):\n    for x, y in b: e(x)", r"ValueError.*faulty.py, line 5"),
    ("adaptation", "class part(fsray.Adaptation): ...", "needs a __call__"),
    (
        "adaptation",
        """
        class part(fsray.Adaptation):
            def __call__(self, e, b): ...
            def validate(self, e, b): return {"loss": 1}
        """,
        "must give val_accuracy or val_loss",
    ),
]


@pytest.mark.parametrize(("kind", "source", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_faulty_step_is_refused_at_planning_by_name(kind, source, message, data, tmp_path):
    head = "import fsray, torch.nn.functional as F; from torch import nn\n"
    head += "Old = type('Old', (fsray.Training,), {'__init__': lambda self: None})\n"
    text = f"{head}@fsray.register.{kind}\n{textwrap.dedent(source).strip()}"
    (tmp_path / "faulty.py").write_text(text)
    runpy.run_path(str(tmp_path / "faulty.py"), run_name="faulty")
    with pytest.raises(InputError, match=message) as refusal:
        plan_for(data, tmp_path, {"method": "part"})
    assert f"{kind} 'part'" in str(refusal.value)
