"""What the MLflow runs of a search and of its trials should hold."""

from collections.abc import Callable, Iterable, Iterator

from fsray.analysis.search_records import Cost, SearchRecord, spell_point
from fsray.store.keys import key_of
from fsray.tracking.run_records import ERROR_TAG, KIND_TAG, RunRecord

_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}


def search_runs(
    searches: Iterable[SearchRecord], run_id_of: Callable[[str], str]
) -> Iterator[RunRecord]:
    """To be logged one by one, so that a search has its run by the time its trials need it."""
    for search in searches:
        yield _search_record(search)
        yield from _trial_records(search, run_id_of(search.key))


def _search_record(search: SearchRecord) -> RunRecord:
    metrics = {f"trials_{state}": float(search.count(state)) for state in _STATUS}  # type: ignore[arg-type]
    metrics |= {"search_seconds": search.cost.seconds, "search_flops": search.cost.flops}
    tags = {KIND_TAG: "search"}
    if (best := search.best) and best.score is not None:
        metrics["best_score"] = best.score
        tags["fsray.best"] = f"trial-{best.number}: {spell_point(best.point)}"
    params = {"scored_on": search.scored_on}
    return RunRecord(search.key, search.name, "FINISHED", params, tags, metrics)


def _trial_records(search: SearchRecord, search_run_id: str) -> Iterator[RunRecord]:
    """A trial's accuracy is its `score`, so that it never mixes with the cells' on a target."""
    for trial in search.trials:
        cost = sum(trial.costs.values(), Cost())
        scored = {} if trial.score is None else {"score": trial.score}
        tags = {KIND_TAG: "trial", "fsray.state": trial.state, "mlflow.parentRunId": search_run_id}
        yield RunRecord(
            key_of([search.key, trial.number, trial.point]),
            f"trial-{trial.number}",
            _STATUS[trial.state],
            {key: str(value) for key, value in (search.settings | trial.point).items()},
            tags | ({ERROR_TAG: trial.error} if trial.error else {}),
            {**scored, "seconds": cost.seconds, "flops": cost.flops},
            {"val_accuracy": trial.curve} if trial.curve else {},
            trial.times,
        )
