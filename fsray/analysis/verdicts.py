"""A verdict on each of a study's claims."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fsray.analysis.cells import MEASURES, CellResult, groups, spell_all
from fsray.analysis.inference import ALPHA, t_tests, why_untested
from fsray.analysis.time_ratios import is_timed_once, timed_unlike
from fsray.errors import InputError, first_few, unknown
from fsray.study.claims import Claim

COLUMNS = (
    *("claim", "verdict", "difference", "low", "high", "p", "p_holm", "margin"),
    *("seeds", "missing", "seeds_needed", "metric", "contrast", "remarks"),
)

Pair = tuple[CellResult, CellResult]
Trials = Mapping[CellResult, int]  # of the search that tuned each cell


def check_claims(claims: Sequence[Claim]) -> list[Claim]:
    for claim in claims:
        if not isinstance(claim, Claim):
            raise InputError(f"A study's claims are fsray.Claim objects, and {claim!r} is not.")
        if claim.metric not in MEASURES:
            raise unknown("metric", claim.metric, MEASURES)
    return [claim.checked() for claim in claims]


def judge(claims: Sequence[Claim], cells: Sequence[CellResult], trials: Trials) -> pd.DataFrame:
    """A row for each claim, with Holm's correction over the claims alone.

    A claim with a cell missing stays unresolved, since what fails may be what scores badly. Its
    effect is then that of the seeds that are complete.
    """
    if not claims:
        return pd.DataFrame(columns=list(COLUMNS))
    frame = t_tests(pd.DataFrame(_sample(claim, cells, trials) for claim in claims))
    is_decided = (frame["p_holm"] < ALPHA) & (frame["missing"] == 0)
    size, margin = frame["difference"], frame["margin"]
    holds = (size.abs() < margin).where(margin > 0, size > 0)
    untested = [
        [why_untested(seeds, difference)] if np.isnan(p) and pairs else []
        for p, seeds, difference, pairs in frame[["p", "seeds", "difference", "pairs"]].to_numpy()
    ]
    return frame.assign(
        verdict=np.where(is_decided, np.where(holds, "supported", "contradicted"), "unresolved"),
        margin=margin.where(margin > 0),
        remarks=["; ".join(a + b) for a, b in zip(untested, frame["remarks"], strict=True)],
    )[list(COLUMNS)]


def _sample(claim: Claim, cells: Sequence[CellResult], trials: Trials) -> dict[str, Any]:
    others = [axis for axis in cells[0].axes if axis not in claim.arm]
    eligible = [cell for cell in cells if cell.has(claim.where)]
    arm, versus = (
        {cell.at(others): cell for cell in eligible if cell.has(side)}
        for side in (claim.arm, claim.versus)
    )
    found = [(cell, versus[point]) for point, cell in arm.items() if point in versus]
    pairs = _informative(found, others, in_cost=claim.metric not in ("accuracy", "ci95"))
    values = np.array([[c.measures.get(claim.metric, np.nan) for c in pair] for pair in pairs])
    values = values.reshape(-1, 2)
    is_unlike = np.array(timed_unlike(pairs, claim.metric), bool) & ~np.isnan(values).any(axis=1)
    differences = pd.Series(values[:, 0] - values[:, 1]).mask(is_unlike)
    by_seed = differences.groupby([cell.axes["seed"] for cell, _ in pairs]).mean(skipna=False)
    if is_timed_once(pairs, claim.metric):
        by_seed = pd.Series([by_seed.mean()])
    missing = int(np.isnan(values).sum())
    return {
        "claim": claim.text,
        "metric": claim.metric,
        "contrast": _contrast(claim, [cell for cell, _ in pairs], others),
        "difference": by_seed.mean(),
        "spread": by_seed.std(),
        "seeds": by_seed.count(),
        "missing": missing + int(is_unlike.sum()),
        "margin": claim.margin or 0,
        "exact": "flops" in claim.metric,
        "pairs": len(pairs),
        "remarks": [
            *_left_out(len(found), len(pairs), len(arm) + len(versus) - 2 * len(found)),
            *_remarks(claim, pairs, missing, trials),
        ],
    }


def _informative(pairs: Sequence[Pair], others: Sequence[str], in_cost: bool) -> list[Pair]:
    """Without those that are one computation in every seed, whose zeros would dilute the rest."""
    axes = [axis for axis in others if axis != "seed"]
    differing = {one.at(axes) for one, other in pairs if not one.repeats(other, in_cost)}
    return [pair for pair in pairs if pair[0].at(axes) in differing]


def _left_out(pairs: int, informative: int, unpaired: int) -> Iterator[str]:
    if not pairs:
        yield "this grid has no such pair of cells"
    elif not informative:
        yield "the two arms are one computation, so they are no evidence"
    elif informative < pairs:
        yield f"{pairs - informative:,} pairs of cells are one computation and are left out"
    if pairs and unpaired:
        yield f"{unpaired:,} cells have no counterpart in the grid and are left out"


def _contrast(claim: Claim, cells: Sequence[CellResult], others: Sequence[str]) -> str:
    """What was compared, which a narrowed grid can make less than what was claimed."""
    keys = [key for key in dict.fromkeys([*others, *claim.where]) if key != "seed"]
    scope = {key: [v for (v,) in groups(cells, [key])] for key in keys} if cells else claim.where
    parts = (f"{key} {first_few(map(str, values), 10)}" for key, values in scope.items())
    return f"{spell_all(claim.arm)} − {spell_all(claim.versus)}" + (
        f", over {'; '.join(parts)}" if scope else ""
    )


def _remarks(claim: Claim, pairs: Sequence[Pair], missing: int, trials: Trials) -> Iterator[str]:
    cells = [cell for pair in pairs for cell in pair]
    if not pairs:
        return
    if missing:
        yield f"no verdict while {missing:,} of its {len(cells):,} cells have no {claim.metric}"
    if unequal := next(((trials[a], trials[b]) for a, b in pairs if trials[a] != trials[b]), None):
        yield "the arms were not tuned alike: {} trials of a search against {}".format(*unequal)
    if claim.metric.startswith("adaptation"):
        yield "episodes are fitted together here, unlike in a paper's timings"
    if unlike := sum(timed_unlike(pairs, claim.metric)):
        yield f"{unlike:,} of its {len(pairs):,} pairs of cells were not timed alike"
    if is_timed_once(pairs, claim.metric):
        yield "a stage that was timed once serves all seeds, so they count as one"
    if claim.metric != "accuracy":
        return
    if any(cell.fact("transductive") for cell in cells):
        yield "some cells are transductive"
    if any(a.stages and b.stages and not met_same_episodes(a, b) for a, b in pairs):
        yield "the arms met different episodes, and are paired by seed only"
    if all(map(_has_fixed_weights, cells)):
        yield "the weights are fixed, so the seeds do not measure the variance of base training"


def met_same_episodes(one: CellResult, other: CellResult) -> bool:
    digest = one.fact("episodes_digest")
    return digest is not None and digest == other.fact("episodes_digest")


def _has_fixed_weights(cell: CellResult) -> bool:
    is_given = any(each.kind == "weights" and "seed" not in each.settings for each in cell.stages)
    return is_given and not cell.measures["train_flops"]
