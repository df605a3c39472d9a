"""Each arm against the baseline, paired by seed."""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import pandas as pd

from fsray.analysis.inference import t_tests
from fsray.config.dotted import Value

STATISTICS = ("difference", "low", "high", "p", "p_holm", "seeds", "missing", "seeds_needed")


def paired_differences(
    scores: pd.DataFrame,
    axes: Sequence[str],
    baseline: Mapping[str, Value],
    untested: Container[tuple[Value, ...]] = (),
) -> pd.DataFrame:
    """A row for each combination of `axes` outside the baseline arm, with `STATISTICS`.

    `scores` has `axes`, `seed` and `accuracy`, which is NaN where a cell has no result. `baseline`
    gives a value to some of the axes. `missing` counts the seeds that only one side has, or none.
    The combinations in `untested` get no test, and do not count in Holm's correction.
    """
    points = scores[list(axes)].drop_duplicates()
    is_baseline = points[list(baseline)].isin({axis: [value] for axis, value in baseline.items()})
    arms = points[~is_baseline.all(axis="columns")].reset_index(drop=True)

    # A table of points by seeds would be mostly empty where points have seeds of their own.
    known = pd.MultiIndex.from_frame(points)
    point = known.get_indexer(pd.MultiIndex.from_frame(scores[list(axes)]))
    own = known.get_indexer(pd.MultiIndex.from_frame(arms))
    partner = known.get_indexer(pd.MultiIndex.from_frame(arms.assign(**baseline)))
    cells = pd.DataFrame(
        {"point": point, "seed": pd.factorize(scores["seed"])[0], "accuracy": scores["accuracy"]}
    )
    sides = pd.DataFrame({"row": arms.index, "point": own, "partner": partner})
    pairs = cells.merge(sides, on="point").merge(
        cells.rename(columns={"point": "partner"}), on=["partner", "seed"], suffixes=("", "_base")
    )
    by_seed = (pairs["accuracy"] - pairs["accuracy_base"]).groupby(pairs["row"])
    seeds, shared = (
        count.reindex(arms.index, fill_value=0) for count in (by_seed.count(), by_seed.size())
    )
    planned = np.bincount(point, minlength=len(known) + 1)  # an absent partner, at -1, has none
    samples = pd.DataFrame(
        {
            "difference": by_seed.mean(),
            "spread": by_seed.std(),
            "seeds": seeds,
            "missing": planned[own] + planned[partner] - shared - seeds,
        },
        index=arms.index,
    )
    samples.loc[[row in untested for row in arms.itertuples(False, None)], "spread"] = np.nan
    return arms.join(t_tests(samples)[list(STATISTICS)])
