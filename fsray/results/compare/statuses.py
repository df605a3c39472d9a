"""Which rows of somebody's table are finished runs, by the words that tools and people use."""

import re
import unicodedata
from collections.abc import Collection

from fsray.settings import Value

_FINISHED = {
    *("finished", "done", "complete", "completed", "ok", "okay"),
    *("success", "successful", "succeeded", "pass", "passed"),
}
_FAILED = {
    *("failed", "fail", "failure", "unfinished", "incomplete", "crashed", "crash", "killed"),
    *("timeout", "timedout", "oom", "outofmemory", "cancelled", "canceled", "diverged"),
    *("aborted", "interrupted", "preempted", "errored", "nodefail"),
}
# These are also values of axes, so they alone do not make a column one of statuses.
_NOT_YET = {"error", "running", "pending", "queued", "scheduled", "waiting", "stopped", "pruned"}
_YES, _NO = {"true", "yes", "y", "1"}, {"false", "no", "n", "0", ""}
_RAY_TUNE = {"PENDING", "RUNNING", "PAUSED", "TERMINATED", "ERROR"}


def is_unfinished(text: str) -> bool:
    return _word(text) in _FAILED | _NOT_YET


def finished_among(
    heading: str, values: Collection[Value], also: Collection[str] = ()
) -> set[Value] | None:
    """Those of a column's distinct values that mean "finished". None if it holds no statuses.

    `also` are the user's own words for it.
    """
    word_of, own = {value: _word(value) for value in values}, set(map(_word, also))
    meant = _finished_words(_word(heading).removeprefix("is"), set(word_of.values()), own)
    if meant is None:
        return None
    if set(values) <= _RAY_TUNE:  # elsewhere, a terminated run is one that was killed
        meant = {"terminated"}
    return {value for value, word in word_of.items() if word in meant or word in own}


def _finished_words(heading: str, words: set[str], own: set[str]) -> set[str] | None:
    if re.fullmatch(r"(exit|return)(code|status)|rc", heading) and "0" in words:
        return {"0"}
    # Ray Tune's `done` is false in every row of some finished experiments.
    if words <= _YES | _NO and words != {""} and (words & _YES or heading != "done"):
        if heading in _FINISHED:
            return _YES
        if heading in _FAILED | {"error"}:
            return _NO
    is_message = re.fullmatch(r"(error|exception)(message|msg)?|traceback", heading)
    if is_message and "" in words and any(re.search("[a-z]{4}", word) for word in words - _NO):
        return {""}
    finished, failed = words & (_FINISHED | own), words & _FAILED
    if re.fullmatch(r"(run|job|trial|task)?status", heading):
        finished |= words & {"true", "yes"}
    elif re.search("status|state|outcome|result", heading):
        if not finished and not failed:
            return None
    elif not (finished and words & (_FAILED | _NOT_YET)) and not (
        failed and words - failed <= {""}
    ):
        return None
    return finished or {""}  # some people mark only the runs that went wrong


def _word(value: Value) -> str:
    """`Timed out` is `timedout`, and Optuna's `TrialState.COMPLETE` is `complete`."""
    text = unicodedata.normalize("NFKC", str(value))
    text = re.sub(r"^[A-Za-z]\w*\.(?=[A-Za-z])", "", text).casefold()
    return re.sub(r"[\W_]", "", text) or text
