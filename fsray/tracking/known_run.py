"""A run as MLflow has it, and how it stands to what it should hold."""

import math
from dataclasses import dataclass, field

from fsray.store.migrations.format_1 import upgraded_params
from fsray.tracking.run_records import KIND_TAG, RESULT_TAG, RunRecord

LONGEST_VALUE = 6000  # MLflow's limit for a param; settings.json has the whole value


@dataclass
class KnownRun:
    id: str
    status: str
    artifacts: str
    start: int  # in milliseconds since the epoch
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)

    def stands_for(self, record: RunRecord) -> bool:
        """Whether it is that cell's run, logged by a grid with other axes."""
        if (self.status, self.tags.get(RESULT_TAG)) != (record.status, record.tags.get(RESULT_TAG)):
            return False
        names = record.known_by if RESULT_TAG in self.tags else record.params
        return _agree(self.params, {name: record.params[name][:LONGEST_VALUE] for name in names})

    def precedes(self, record: RunRecord, its_run: "KnownRun") -> bool:
        """Whether it has that cell's settings, and another result or none."""
        if RESULT_TAG in self.tags and self.tags[RESULT_TAG] == record.tags.get(RESULT_TAG):
            return False
        theirs = upgraded_params(its_run.tags, its_run.params | its_run.new_params(record))
        return _agree(upgraded_params(self.tags, self.params), theirs)

    def new_params(self, record: RunRecord) -> dict[str, str]:
        """A param cannot change. A finished run gains only those that name it in another grid."""
        names = record.known_by if self.status == "FINISHED" else record.params
        return {n: record.params[n][:LONGEST_VALUE] for n in names if n not in self.params}

    def new_metrics(self, record: RunRecord) -> dict[str, float]:
        """MLflow cannot delete a metric, so NaN replaces one that no longer holds."""
        is_derived = record.tags.get(KIND_TAG) in ("summary", "arm")
        gone = [
            name
            for name, old in self.metrics.items()
            if is_derived or name.endswith("overhead")  # all else follows from the run's key
            if name not in record.metrics and not math.isnan(old)
        ]
        changed = {
            name: new for name, new in record.metrics.items() if self.metrics.get(name) != new
        }
        return dict.fromkeys(gone, math.nan) | changed

    def new_tags(self, record: RunRecord) -> dict[str, str]:
        tags = {name: text[:LONGEST_VALUE] for name, text in record.tags.items()}
        return {name: text for name, text in tags.items() if self.tags.get(name) != text}


def _agree(one: dict[str, str], other: dict[str, str]) -> bool:
    """In the params that both have, since a run lacks the settings that it did not read."""
    return all(one.get(name, text) == text for name, text in other.items())
