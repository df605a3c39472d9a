"""A run as MLflow has it, and how it stands to what it should hold."""

import math
from dataclasses import dataclass, field

from fsray.analysis.cells import METRICS
from fsray.config.dotted import flatten
from fsray.config.settings import Experiment
from fsray.tracking.run_records import KIND_TAG, RunRecord

LONGEST_VALUE = 6000  # MLflow's limit for a param; settings.json has the whole value
_DEFAULTS = {name: str(value) for name, value in flatten(Experiment()).items()}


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
        """A run from before a setting existed had that setting's default."""
        return self.status == "FINISHED" and all(
            self.params.get(name, _DEFAULTS.get(name)) == record.params[name]
            for name in record.known_by
        )

    def new_metrics(self, record: RunRecord) -> dict[str, float]:
        """MLflow cannot delete a metric, so NaN replaces one that no longer holds."""
        is_derived = record.tags.get(KIND_TAG) in ("summary", "arm")
        gone = [
            name
            for name in (self.metrics if is_derived else METRICS)
            if name not in record.metrics and not math.isnan(self.metrics.get(name, math.nan))
        ]
        changed = {
            name: new for name, new in record.metrics.items() if self.metrics.get(name) != new
        }
        return dict.fromkeys(gone, math.nan) | changed

    def new_tags(self, record: RunRecord) -> dict[str, str]:
        tags = {name: text[:LONGEST_VALUE] for name, text in record.tags.items()}
        return {name: text for name, text in tags.items() if self.tags.get(name) != text}
