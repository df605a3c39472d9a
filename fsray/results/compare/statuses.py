"""Tells which rows of a table are finished runs, and asks where a heading does not say."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any

import pandas as pd

from fsray.errors import InputError, first_few
from fsray.results.compare.columns import Tell, bare_name
from fsray.settings import Value

_FINISHED = re.compile(r"finished|completed?|done|ok(ay)?|succe(ss|ssful|eded)|pass(ed)?")
_FAILED = re.compile(
    r"fail(ed|ure)?|crash(ed)?|killed|diverged|timed?out|oom|outofmemory|error(ed)?|cancell?ed"
    r"|aborted|interrupted|preempted|unfinished|incomplete"
)
_YES, _NO = {"true", "yes", "y", "1"}, {"false", "no", "n", "0", ""}
_ADVICE = (
    "Give --status COLUMN, with --finished VALUE for a finished run, or --status '' if the table "
    "has no statuses."
)


def read_statuses(
    table: pd.DataFrame, finished: Collection[str], is_named: bool, tell: Tell
) -> pd.DataFrame:
    """For each column that holds statuses, whether each row is a finished run.

    `finished` are the user's words for that. With `is_named`, the user has chosen the columns.
    """
    found, own = {}, set(map(_word, finished))
    for name, column in table.items():
        words = {value: _word(value) for value in column.cat.categories}
        heading = _word(bare_name(str(name))).removeprefix("is")
        meant = _finished_words(heading, set(words.values()), own, is_named)
        if meant is None:
            continue
        if "TERMINATED" in words and not meant:  # Ray Tune's. Elsewhere it means killed.
            meant = {"terminated"}
        found[name] = column.isin([value for value, word in words.items() if word in meant])
        if not found[name].any():
            raise InputError(f"The table has no finished run. {_list_unfinished(column)} {_ADVICE}")
        if not found[name].all():
            tell(_list_unfinished(column[~found[name]]))
    return pd.DataFrame(found, table.index)


def require_no_failures(results: pd.DataFrame) -> None:
    """Refuse runs with a result if a column that is no axis seems to say that some failed."""
    for name, column in results.items():
        values = {_word(value): value for value in column.unique()}
        is_flag = values.keys() <= _YES | _NO and _FINISHED.fullmatch(_word(str(name)))
        has_failed = any(map(_FAILED.fullmatch, values))
        is_under_way = "running" in values and any(map(_FINISHED.fullmatch, values))
        if len(values) > 1 and (is_flag or has_failed or is_under_way):
            shown = first_few(map(repr, values.values()))
            raise InputError(f"{name!r} may say which runs failed: it has {shown}. {_ADVICE}")


def _finished_words(heading: str, words: set[str], own: set[str], named: bool) -> set[str] | None:
    """The words of a column that mean a finished run. None if its heading shows no statuses."""
    finished = set(filter(_FINISHED.fullmatch, words)) | words & own
    failed = set(filter(_FAILED.fullmatch, words))
    if named and own:
        return finished
    if re.fullmatch(r"(exit|return)(code|status)|rc", heading) and "0" in words:
        return {"0"}
    if words <= _YES | _NO and words != {""}:
        if _FAILED.fullmatch(heading):
            return _NO
        # Ray Tune's `done` is false in every row of some finished experiments.
        if re.fullmatch("finished|completed?", heading) or (heading == "done" and words & _YES):
            return _YES
    is_message = re.fullmatch(r"(error|exception)(message|msg)?|traceback", heading)
    if is_message and "" in words and any(re.search("[a-z]{4}", word) for word in words - _NO):
        return {""}
    if re.fullmatch(r"(run|job|trial|task)?status", heading):
        finished |= words & {"true", "yes"}
    elif not named and not (heading.endswith(("status", "state", "outcome")) and finished | failed):
        return None
    # Some people mark only the runs that went wrong.
    return {""} if words - failed == {""} else finished


def _list_unfinished(statuses: "pd.Series[Any]") -> str:
    kinds = (
        f"{status!r} ({statuses.index.name}{'s' if len(rows) > 1 else ''} "
        f"{first_few(map(str, rows), 3)})"
        for status, rows in statuses.groupby(statuses, sort=False, observed=True).groups.items()
    )
    return (
        f"Rows that count as missing by their {statuses.name}: {first_few(kinds, 8)}. "
        "--finished names other values that mean a finished run."
    )


def _word(value: Value) -> str:
    """`Timed out` is `timedout`, and Optuna's `TrialState.COMPLETE` is `complete`."""
    text = unicodedata.normalize("NFKC", str(value))
    text = re.sub(r"^[A-Za-z]\w*\.(?=[A-Za-z])", "", text).casefold()
    return re.sub(r"[\W_]", "", text) or text
