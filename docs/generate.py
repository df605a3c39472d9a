"""Writes the pages that follow from others: the reference, and the tutorial as a notebook."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import jupytext
from pydantic import TypeAdapter
from sphinx.pycode import ModuleAnalyzer

from fsray.fewshot.api.steps import describe_steps, summary_of
from fsray.fewshot.dotted import GROUPS
from fsray.fewshot.methods.choice import choose
from fsray.fewshot.parts.registry import built_in
from fsray.fewshot.parts.values import default_settings, field_of
from fsray.fewshot.settings import STEP_AXES, Experiment
from fsray.settings import Dimension, Range

DOCS = Path(__file__).parent
_ORIGIN = "<!-- `make docs` writes this page from the code. -->"
_SETTINGS = """# Settings

A setting is a named value that decides what a [cell](../glossary.md#studies) computes. Give one in
a study's file, or on the command line as `--set KEY=VALUE`. Give it several values, and it becomes
an axis of the study.

The defaults are the sizes of the [affines paper](../papers.md), and a preset replaces many of them.
fsray refuses a combination that has no meaning before it trains anything, and says why.
[Limits of size](../limits.md) has the largest values. Your own [steps](../steps.md) and
[parts](../parts.md) add settings and values to these."""
_STEPS = """# Steps

A method is made of up to three steps: a training, an adaptation and a head. These are the steps
that come with fsray. [Writing a method](../steps.md) says how to combine them and how to add yours.
[Methods](../methods.md), [Episodic methods](../episodic.md) and
[Today's methods](../todays-methods.md) have their recipes.

The last column is what a search varies when you [tune every arm](../search.md#tuning-every-arm).
It leaves out a setting that the arm does not read, such as `lft.lr` without LFT."""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPES = {"integer": "a whole number", "number": "a number", "string": "text"}


def pages() -> dict[Path, str]:
    return {
        DOCS / "reference" / "settings.md": _page(_SETTINGS, _setting_sections()),
        DOCS / "reference" / "steps.md": _page(_STEPS, _step_sections()),
        DOCS / "tutorial.ipynb": _notebook(DOCS / "tutorial.md"),
    }


def _page(opening: str, sections: Iterable[str]) -> str:
    return "\n\n".join([_ORIGIN, opening, *sections]) + "\n"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _setting_sections() -> Iterator[str]:
    defaults = default_settings()
    groups = ["", *GROUPS, *sorted(built_in())]
    keys = sorted(defaults, key=lambda key: groups.index(key.rpartition(".")[0]))
    for group, members in groupby(keys, lambda key: key.rpartition(".")[0]):
        owner = (GROUPS.get(group) or built_in()[group].function) if group else Experiment
        yield f"## {group}\n\n{summary_of(owner)}" if group else "## General settings"
        yield _table(
            ["Key", "Default", "Takes", "Meaning"],
            (
                [f"`{key}`", _shown(defaults[key]), _takes(key), _meaning(owner, key)]
                for key in members
            ),
        )


def _meaning(owner: Any, key: str) -> str:
    """The docstring under the attribute, in the nearest class that has one."""
    name = "head_step" if key == "head" else key.rpartition(".")[2]
    for each in (each for each in owner.__mro__ if each.__module__.startswith("fsray.")):
        texts = ModuleAnalyzer.for_module(each.__module__).find_attr_docs()
        if lines := texts.get((each.__name__, name)):
            return " ".join(lines).strip()
    raise LookupError(f"The setting {key} needs a docstring, in {owner.__module__}.")


def _shown(value: object) -> str:
    return f"`{str(value).lower()}`"


def _takes(key: str) -> str:
    schema = TypeAdapter(field_of(key).rebuild_annotation()).json_schema()
    *others, last = (text for each in schema.get("anyOf", [schema]) for text in _forms(each))
    return f"{', '.join(others)} or {last}" if others else last


def _forms(schema: Mapping[str, Any]) -> list[str]:
    if schema["type"] == "boolean":
        return [_shown(True), _shown(False)]
    if "enum" in schema or "const" in schema:
        return list(map(_shown, schema.get("enum") or [schema["const"]]))
    bounds = (f"{sign} {schema[name]:g}" for name, sign in _BOUNDS.items() if name in schema)
    return [f"{_TYPES[schema['type']]} {' and '.join(bounds)}".strip()]


def _step_sections() -> Iterator[str]:
    steps = sorted(describe_steps(), key=lambda step: step["name"])
    for kind in STEP_AXES:
        yield f"## {kind.capitalize()}s"
        yield _table(
            ["Name", "What it is", "What it sees", "Tuned in"],
            (_step_row(step) for step in steps if step["kind"] == kind),
        )


def _step_row(step: Mapping[str, Any]) -> list[str]:
    name, part = step["name"], built_in()[step["name"]]
    space = {**choose(part, Experiment()).step.also_tunes, **part.space}
    return [
        f"[`{name}`](settings.md#{name})" if step["settings"] else f"`{name}`",
        step["summary"],
        "; ".join(step["sees"]),
        "; ".join(f"`{key}` {_extent(each)}" for key, each in space.items()),
    ]


def _extent(dimension: Dimension) -> str:
    if isinstance(dimension, Range):
        return f"from {dimension.low:g} to {dimension.high:g}{' (log)' * dimension.log}"
    return f"among {', '.join(map(str, dimension))}"


def _notebook(page: Path) -> str:
    notebook = jupytext.read(page)
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"  # in place of a random one
    return f"{jupytext.writes(notebook, fmt='ipynb')}\n"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
