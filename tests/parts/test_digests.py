"""A digest changes with all that a part reads, and with nothing else."""

import ast
import linecache
import runpy
import sys
from itertools import count
from types import ModuleType

import pytest

from fsray import InputError
from fsray.parts.code import Code
from fsray.parts.source import Source

IMPORTS = "import os\nimport sys\nimport pydantic\nimport torch\nimport torch.nn.functional as F\n"
_NUMBERS = count()


@pytest.fixture
def as_script(tmp_path):
    def run(text):
        (file := tmp_path / f"script{next(_NUMBERS)}.py").write_text(text)
        return runpy.run_path(str(file), run_name="mine")

    return run


@pytest.fixture
def as_notebook(monkeypatch):
    """As IPython runs cells: their lines are in no file, and each statement is compiled apart."""

    def run(*cells, flags=0):
        names = vars(ModuleType("mine"))
        for cell in cells:
            name = f"/no/such/ipykernel/{next(_NUMBERS)}.py"
            entry = len(cell), None, cell.splitlines(keepends=True), name
            monkeypatch.setitem(linecache.cache, name, entry)
            for statement in ast.parse(cell).body:
                exec(compile(ast.Module([statement], []), name, "exec", flags), names)
        return names

    return run


@pytest.mark.parametrize(
    ("heading", "use"),
    [
        ("W = torch.ones(2, requires_grad=1 < 2)", "W"),
        (
            "W = torch.nn.Linear(2, 2, bias=False)\ntorch.nn.init.eye_(W.weight)\n"
            "W.requires_grad_(1 < 2)",
            "W",
        ),
        ("W = torch.ones(2)\nW.gain = 1 < 2", "W.gain"),
        ("class Meta(type):\n  gain = 1 < 2\nclass A(metaclass=Meta): ...", "A.gain"),
        (
            "class Meta(type):\n  def __call__(cls): return 1 < 2\nclass A(metaclass=Meta): ...",
            "A()",
        ),
        (
            "class B(pydantic.BaseModel):\n  gain: bool = 1 < 2\n"
            "class A(pydantic.BaseModel):\n  inner: list[B]",
            "A(inner=[{}])",
        ),
        ("import functools\nclass A:\n  __call__ = functools.partialmethod(max, 1 < 2)", "A()()"),
        ("class A:\n  __gain__ = 1 < 2", "A.__gain__"),
        ("class A(pydantic.BaseModel):\n  _gain: bool = 1 < 2", "A()._gain"),
        (
            "class A(pydantic.BaseModel):\n"
            "  _gain = pydantic.PrivateAttr(default_factory=lambda: 1 < 2)",
            "A()._gain",
        ),
        (
            "from typing import Annotated\nclass A(pydantic.BaseModel):\n"
            "  w: Annotated[int, pydantic.AfterValidator(lambda _: 1 < 2)]",
            "A(w=0).w",
        ),
    ],
)
def test_an_edit_of_a_value_changes_the_digest(heading, use, as_script):
    def digest(heading):
        return Source(as_script(f"{IMPORTS}{heading}\ndef part(): return {use}")["part"]).digest

    assert digest(heading) == digest(heading) != digest(heading.replace("1 < 2", "1 > 2"))


@pytest.mark.parametrize(
    ("heading", "line", "message"),
    [
        ("", "return os.environ['GAIN']", "part uses os.environ as it runs.* Make it a setting"),
        ("", "return os.environ.get('GAIN', 1)", "part uses os.environ"),
        ("import os as system", "return system.getenv('GAIN')", "part uses os.getenv"),
        ("from os import environ as ENV", "return ENV['GAIN']", "uses os.environ"),
        ("from os import getenv", "return getenv('GAIN')", "uses os.getenv"),
        ("", "import os; return os.environ['GAIN']", "part uses os.environ"),
        ("", "from os import getenv; return getenv('GAIN')", "part uses os.getenv"),
        ("", "import os as o; return o.environ['GAIN']", "part uses os.environ"),
        ("", "return os.environ.setdefault('GAIN', '1')", "part uses os.environ"),
        ("", "return os.path.expandvars('$GAIN')", "expandvars as it runs"),
        ("import argparse", "return argparse.ArgumentParser().parse_args()", "uses parse_args"),
        ("", "F.relu = F.gelu", "part replaces torch.nn.functional.relu, which would change"),
        ("", "torch.nn.ReLU.forward = F.gelu", "part replaces ReLU.forward"),
        ("", "return sys.argv[1]", "part uses sys.argv"),
        (
            "",
            "return getattr(sys.modules[__name__], 'one')",
            "sys.modules, which hides .* dictionary",
        ),
        ("", "return sys._getframe().f_globals['one']", "part uses f_globals"),
    ],
)
def test_what_a_digest_cannot_follow_is_refused_with_the_remedy(heading, line, message, as_script):
    part = as_script(f"{IMPORTS}{heading}\ndef part(): {line}")["part"]
    with pytest.raises(InputError, match=message):
        Code.of(part)


def test_the_environment_may_be_read_at_the_top_and_written_anywhere(as_script, monkeypatch):
    def digest(gain):
        monkeypatch.setenv("GAIN", gain)
        text = "GAIN = os.environ['GAIN']\ndef part(net):\n  os.environ['A'] = 'b'\n"
        text += (
            "  os.environ.update(A='b')\n  os.environ.setdefault('A', str(net.parse_args([])))\n"
        )
        return Source(as_script(f"{IMPORTS}{text}  return GAIN, net.modules()")["part"]).digest

    assert digest("1") == digest("1") != digest("2")


PART = """
from dataclasses import dataclass
from fsray import register

ACTIVATIONS = {"a": lambda x: F.relu(x), "b": lambda x: torch.tanh(x)}

@dataclass
class Sizes:
    ways: int = 3

class Scaled(torch.nn.Module):
    def forward(self, rows: torch.Tensor):
        return F.normalize(rows)

@register.head
def part(support, labels, query):
    def inner(rows: torch.Tensor):
        return Scaled()(ACTIVATIONS["b"](rows))
    return inner(query)[:, : Sizes().ways]
"""


@pytest.mark.parametrize("cells", [[IMPORTS + PART], [IMPORTS, PART]], ids=["one cell", "two"])
@pytest.mark.parametrize("postponed", [False, True])
def test_a_part_has_one_digest_in_a_script_and_a_notebook(cells, postponed, as_script, as_notebook):
    future = "from __future__ import annotations\n" * postponed
    flags = sys.modules["__future__"].annotations.compiler_flag * postponed
    text = [cell.replace("@dataclass\n", "" if postponed else "@dataclass\n") for cell in cells]
    in_script = Source(as_script(future + "".join(text))["part"]).digest
    assert Source(as_notebook(*text, flags=flags)["part"]).digest == in_script
    edited = [cell.replace("torch.tanh", "torch.sin") for cell in text]
    assert Source(as_notebook(*edited, flags=flags)["part"]).digest != in_script
