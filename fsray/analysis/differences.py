"""Each arm against the baseline, paired by seed."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fsray.analysis.inference import t_tests
from fsray.config.dotted import Value

STATISTICS = ("difference", "low", "high", "p", "p_holm", "seeds", "missing", "seeds_needed")


def paired_differences(
    scores: pd.DataFrame, axes: Sequence[str], baseline: Mapping[str, Value]
) -> pd.DataFrame:
    """A row for each combination of `axes` outside the baseline arm, with `STATISTICS`.

    `scores` has `axes`, `seed` and `accuracy`, which is NaN where a cell has no result. `baseline`
    gives a value to some of the axes. `missing` counts the seeds that only one side has, or none.
    """
    accuracy = scores.pivot(index=list(axes), columns="seed", values="accuracy")
    planned = scores.assign(planned=1).pivot(index=list(axes), columns="seed", values="planned")
    points = scores[list(axes)].drop_duplicates()
    is_baseline = points[list(baseline)].isin({axis: [value] for axis, value in baseline.items()})
    arms = points[~is_baseline.all(axis="columns")].reset_index(drop=True)
    partners = arms.assign(**baseline)

    def at(table: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
        return table.reindex(rows.set_index(list(axes)).index).reset_index(drop=True)

    by_seed = at(accuracy, arms) - at(accuracy, partners)
    seeds = by_seed.count(axis=1)
    expected = (at(planned, arms).notna() | at(planned, partners).notna()).sum(axis=1)
    samples = pd.DataFrame(
        {
            "difference": by_seed.mean(axis=1),
            "spread": by_seed.std(axis=1),
            "seeds": seeds,
            "missing": expected - seeds,
        }
    )
    return arms.join(t_tests(samples)[list(STATISTICS)])
