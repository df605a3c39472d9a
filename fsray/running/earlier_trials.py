"""Whether a search's earlier trials still hold, and those that it takes from other results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from fsray.errors import InputError
from fsray.host.paths import absolute
from fsray.parts.reads import READS, changed_among, file_state
from fsray.results.record_files import read_record
from fsray.search.objectives import Objective
from fsray.search.records import SearchRecord, TrialRecord
from fsray.store.keys import key_of
from fsray.store.store import Store


def current_key(
    objective: Objective, trials_of: Callable[[Objective], list[TrialRecord]], store: Store
) -> str:
    """The search's key, or a new one if its trials read a file that has changed since.

    A failed run leaves no list of what it read, so a user's code that only ever failed starts anew.
    """
    state_of = cache(file_state)
    while True:
        trials = trials_of(objective)
        stages = store.find_all({key for trial in trials for key in trial.stages})
        reads = (each.manifest.facts.get(READS, {}) for each in stages.values())
        only_failed = {e.state for e in trials} == {"failed"} and "run" in objective.task.kinds
        if not (only_failed or any(changed_among(each, state_of) for each in reads)):
            break
        objective = replace(objective, key=key_of([objective.key, READS]))
    return objective.key


def taken_searches(objectives: Sequence[Objective]) -> Sequence[SearchRecord]:
    """One for each objective, from the results that `search.trials_from` names, or else none."""
    if not (folder := next(filter(None, (e.search.trials_from for e in objectives)), None)):
        return ()
    searches = read_record(absolute(folder)).searches
    theirs = [({key for t in e.trials for key in t.point}, len(e.trials)) for e in searches]
    if theirs != [(set(each.search.dimensions), each.search.trials) for each in objectives]:
        raise InputError(
            f"The searches in {folder} have other settings or budgets than this study's. Leave out "
            "search.trials_from to search afresh."
        )
    return searches
