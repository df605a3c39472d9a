"""Brings one MLflow experiment in line with a list of records, finding runs again by key."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag

from fsray.tracking.runs import ERROR_TAG, KEY_TAG, RunRecord

_PAGE_SIZE = 1000
_LONGEST_VALUE = 6000  # MLflow's limit for a param; settings.json has the whole value


@dataclass(frozen=True)
class _KnownRun:
    id: str
    status: str
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    def shows(self, record: RunRecord) -> bool:
        error = record.tags.get(ERROR_TAG, "")[:_LONGEST_VALUE] or None
        has_metrics = record.metrics.items() <= self.metrics.items()
        return (self.status, self.error) == (record.status, error) and has_metrics


class Tracker:
    """Every write holds a file lock, so studies that share an output folder take turns."""

    def __init__(self, uri: str, out: Path, study: str, preset: str) -> None:
        self._lock = FileLock(out / ".mlflow.lock")
        self._tags = {"fsray.study": study, "fsray.preset": preset}
        self._known: dict[str, _KnownRun] = {}
        with self._lock:
            self._client = MlflowClient(uri)
            # A server keeps artifacts itself; a bare database would use the working directory.
            artifacts = None if uri.startswith("http") else (out / "mlflow-artifacts").as_uri()
            self._experiment_id = self._open_experiment(f"{study}/{preset}", artifacts)
            for run in self._search():
                self._remember(run)
                if run.info.status == "RUNNING":  # its writer died halfway
                    self._client.set_terminated(run.info.run_id, "KILLED")

    @property
    def run_ids(self) -> dict[str, str]:
        return {key: run.id for key, run in self._known.items()}

    def log(self, records: Iterable[RunRecord]) -> None:
        for record in records:
            if not self._is_logged(record):
                with self._lock:
                    self._write(record)

    def _is_logged(self, record: RunRecord) -> bool:
        return record.key in self._known and self._known[record.key].shows(record)

    def _write(self, record: RunRecord) -> None:
        for run in self._search(f"tags.`{KEY_TAG}` = '{record.key}'"):  # another study's, perhaps
            self._remember(run)
        if self._is_logged(record):
            return
        start, end = (int(1000 * moment) for moment in record.times or (time.time(),) * 2)
        known = self._known.get(record.key)
        if known is None:
            run = self._client.create_run(
                self._experiment_id, start, {KEY_TAG: record.key}, record.name[:250]
            )
            known = _KnownRun(run.info.run_id, run.info.status)

        metrics = [
            Metric(name, value, int(1000 * time.time()), 0)
            for name, value in record.metrics.items()
            if known.metrics.get(name) != value
        ]
        for name, curve in record.curves.items():
            if name not in known.metrics:
                metrics += [Metric(name, value, end, step) for step, value in enumerate(curve, 1)]
        tags = [
            RunTag(name, text[:_LONGEST_VALUE]) for name, text in (self._tags | record.tags).items()
        ]
        # Params cannot change, and a finished run has them already.
        params = {} if known.status == "FINISHED" else record.params
        self._client.log_batch(
            known.id,
            metrics,
            [Param(name, text[:_LONGEST_VALUE]) for name, text in params.items()],
            tags,
        )
        if params:
            self._client.log_dict(known.id, params, "settings.json")
        if known.error and ERROR_TAG not in record.tags:
            self._client.delete_tag(known.id, ERROR_TAG)
        self._client.set_terminated(known.id, record.status, end)
        error = record.tags.get(ERROR_TAG, "")[:_LONGEST_VALUE] or None
        self._known[record.key] = _KnownRun(known.id, record.status, record.metrics, error)

    def _open_experiment(self, name: str, artifacts: str | None) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            return self._client.create_experiment(name, artifacts, self._tags)
        if experiment.lifecycle_stage == LifecycleStage.DELETED:  # its name stays taken
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _search(self, condition: str = f"tags.`{KEY_TAG}` != ''") -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs(
                [self._experiment_id], condition, max_results=_PAGE_SIZE, page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _remember(self, run: Run) -> None:
        tags = run.data.tags
        known = _KnownRun(run.info.run_id, run.info.status, run.data.metrics, tags.get(ERROR_TAG))
        self._known[tags[KEY_TAG]] = known
