"""The paired t test and Holm's correction. The training seed is the unit of replication."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000

# Differences of equal accuracies come out of floating point a little apart.
ROUNDING = 1e-9

Floats = NDArray[np.float64]


def t_tests(samples: pd.DataFrame) -> pd.DataFrame:
    """Test each row's mean difference, with Holm's correction over the rows.

    `samples` has the columns `difference`, `spread` (the standard deviation) and `seeds`. With a
    `margin`, the test is of |difference| against the margin: a small p then puts the whole
    interval inside or outside it. A row that is `exact` has counts, so it needs no spread.

    Other rows whose seeds agree exactly get no test. Accuracies move in steps, so two seeds can
    agree by chance, and p = 0 would survive any correction. No difference at all gives p = 1, and
    is no evidence for a margin: most often the setting that varies was never read.
    """
    difference, spread, seeds = (
        samples[name].to_numpy(float) for name in ("difference", "spread", "seeds")
    )
    margin, exact = (np.asarray(samples.get(name, 0), float) for name in ("margin", "exact"))
    distance = np.abs(np.abs(difference) - margin)
    agree = spread <= ROUNDING * np.maximum(np.abs(difference), 1)
    certain = agree & ((exact > 0) | ((np.abs(difference) <= ROUNDING) & (margin == 0)))

    with np.errstate(invalid="ignore", divide="ignore"):
        error = np.where(agree, np.nan, spread) / np.sqrt(seeds)
        reach = np.where(certain, 0, special.stdtrit(seeds - 1, 1 - ALPHA / 2) * error)
        p = np.where(certain, distance <= ROUNDING, 2 * special.stdtr(seeds - 1, -distance / error))
        effect_size = distance / spread
    p_holm = holm(p)
    is_open = (p_holm >= ALPHA) & ~agree
    needed = np.full(len(p), np.nan)
    if is_open.any():
        level = ALPHA / np.isfinite(p).sum()  # the strictest that Holm's correction can ask
        needed[is_open] = np.maximum(seeds_needed(effect_size[is_open], level), seeds[is_open] + 1)
    return samples.assign(
        low=difference - reach, high=difference + reach, p=p, p_holm=p_holm, seeds_needed=needed
    )


def holm(p: Floats) -> Floats:
    """Holm's adjusted p values. NaN stands for a test that was not made, and does not count."""
    order = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def seeds_needed(effect_size: Floats, level: float) -> Floats:
    """The fewest seeds at which a two-sided t test has `POWER`; infinite beyond `MOST_SEEDS`."""
    too_few, enough = np.ones(len(effect_size)), np.full(len(effect_size), MOST_SEEDS + 1.0)
    while (enough - too_few > 1).any():
        seeds = np.ceil((too_few + enough) / 2)
        critical = special.stdtrit(seeds - 1, 1 - level / 2)
        # Far in its tail the noncentral t gives NaN, where a miss is all but impossible.
        falls_short = special.nctdtr(seeds - 1, effect_size * np.sqrt(seeds), critical) > 1 - POWER
        too_few = np.where(falls_short, seeds, too_few)
        enough = np.where(falls_short, enough, seeds)
    return np.where(enough > MOST_SEEDS, np.inf, enough)


def why_untested(seeds: int, difference: float = np.nan) -> str:
    """For a row of `t_tests` that has no p value."""
    if seeds == 0:
        return "no seed has both results"
    if seeds == 1:
        return "with one seed nothing follows about the method"
    if abs(difference) <= ROUNDING:
        return "the arms give the very same results, as when nothing reads the setting that varies"
    return "the seeds agree exactly, which leaves no spread to test"
