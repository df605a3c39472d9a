"""The steps that a study can name, as each declares itself."""

from typing import Any

from fsray.fewshot.api.meanings import summary_of
from fsray.fewshot.methods.choice import choose
from fsray.fewshot.methods.method import available_steps
from fsray.fewshot.settings import STEP_AXES, Experiment


def describe_steps() -> list[dict[str, Any]]:
    rows = []
    for part in sorted(available_steps().values(), key=lambda each: STEP_AXES.index(each.kind)):
        sees = choose(part, Experiment()).step.sees()
        if "transductive" in part.borrowed:
            sees.append("the other queries, with transductive=true")
        rows.append(
            {
                "name": part.name,
                "kind": part.kind,
                "own": not part.is_built_in,
                "summary": summary_of(part.function),
                "sees": sees,
                "settings": part.defaults,
            }
        )
    return rows
