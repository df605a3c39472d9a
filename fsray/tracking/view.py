"""How a study's experiment first looks in the MLflow UI: a saved view, with its charts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from fsray.analysis.record import Heading
from fsray.analysis.table import escape_markdown
from fsray.tracking.run_records import CURRENT_TAG

_VIEW_KEY = "fsray"
_VIEW_TAG = f"mlflow.sharedViewState.{_VIEW_KEY}"
_CELLS_ONLY = f"tags.`{CURRENT_TAG}` = 'true'"
_OVERHEADS = ("adaptation_flops_overhead", "adaptation_overhead")


def experiment_tags(heading: Heading, axes: Mapping[str, Sequence[object]]) -> dict[str, str]:
    varied = [axis for axis, values in axes.items() if len(values) > 1] or list(axes)
    costs = _OVERHEADS if heading.baseline else ("eval_seconds",)
    charts: list[dict[str, Any]] = [
        {
            "type": "PARALLEL",
            "selectedParams": varied,
            "selectedMetrics": ["accuracy"],
            "showAllRuns": True,
        },
        *(
            {
                "type": "SCATTER",
                "xaxis": {"key": metric, "type": "METRIC"},
                "yaxis": {"key": "accuracy", "type": "METRIC"},
            }
            for metric in costs
        ),
    ]
    view = {
        "searchFilter": _CELLS_ONLY,
        # The UI draws only the 100 runs that it has loaded. These must not be the best 100.
        "orderByKey": "params.`seed`",
        "orderByAsc": True,
        "runsHiddenMode": "SHOW_ALL",
        "selectedColumns": [
            *(f"metrics.`{metric}`" for metric in ("accuracy", *costs)),
            *(f"params.`{axis}`" for axis in varied),
        ],
        "compareRunSections": [
            {"uuid": _VIEW_KEY, "name": "Comparisons", "display": True, "columns": 1}
        ],
        "compareRunCharts": [
            chart | {"uuid": f"{_VIEW_KEY}-{number}", "metricSectionId": _VIEW_KEY}
            for number, chart in enumerate(charts)
        ],
    }
    saved = {"name": "Cells", "createdAt": 0, "state": json.dumps(view)}
    return {
        "mlflow.experimentKind": "custom_model_development",  # or the UI opens on LLM traces
        "mlflow.note.content": escape_markdown(heading.question),
        _VIEW_TAG: json.dumps(saved),
    }


def page_of(experiment_id: str, tags: Mapping[str, str]) -> str:
    """Its address within the UI. An experiment from before the view gets the filter alone."""
    query = {"viewStateShareKey": _VIEW_KEY} if _VIEW_TAG in tags else {"searchFilter": _CELLS_ONLY}
    query["workflowType"] = "machine_learning"
    return f"#/experiments/{experiment_id}/runs?{urlencode(query)}"
