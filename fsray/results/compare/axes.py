"""Finds the axes of a table, and asks for them where the rows allow more than one reading."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fsray.errors import InputError
from fsray.results.compare.columns import bare_name

# Runs on different tests are never pooled, even if each test has seeds of its own.
_TESTS = {"dataset", "domain", "target", "shots"}

# A number for each row, which rows share if they agree in some columns.
Groups = NDArray[np.intp]


def find_axes(
    table: pd.DataFrame, by: Sequence[str], run: Sequence[str], has_result: "pd.Series[bool]"
) -> list[str]:
    """The columns without which two rows would have the same arm and the same `run` columns.

    One that forms no grid with the seeds is left out, so the caller finds the rows that repeat.
    """
    columns = [name for name in table.columns if name not in (*by, *run)]
    tests = [name for name in columns if bare_name(name) in _TESTS and (table[name] != "").any()]
    arms, given = _groups(table, by), _groups(table, [*tests, *run])
    cells = _crossed(arms, given)
    axes = list(tests)
    if _count(cells) < len(table):
        codes = {name: _groups(table, [name]) for name in columns if name not in tests}
        shared = {name: each for name, each in codes.items() if _is_shared(each, arms, given)}
        needed, seeds = _only_choice(shared, cells), _groups(table, ["seed"])
        for name in needed:
            others = _groups(table, [*tests, *(each for each in needed if each != name)])
            is_crossed = _is_crossed(codes[name], others, arms, given)
            if is_crossed and _has_nested_seeds(codes[name], seeds):
                axes.append(name)
    # A seed that ran transductively does not pair with one that did not.
    if "transductive" in columns:
        results, point = table[has_result], [*by, *axes]
        if _count(_groups(results, [*point, "transductive"])) > _count(_groups(results, point)):
            axes.append("transductive")
    return [name for name in columns if name in axes]


def _is_shared(column: Groups, arms: Groups, runs: Groups) -> bool:
    """Whether two arms of one seed ever agree in it. In names, ids and timings they do not."""
    values = _crossed(column, runs)
    return _count(_crossed(values, arms)) > _count(values)


def _only_choice(columns: Mapping[str, Groups], cells: Groups) -> list[str]:
    """The columns that tell the rows of a cell apart. Those that fill the fullest grid win."""

    def fullness(name: str) -> float:
        return _count(_crossed(columns[name], cells)) / _count(columns[name])

    # Among equals, `task` and `lr` win over a name that joins both, and the left over the right.
    names = sorted(columns, key=lambda name: _count(columns[name]))[::-1]
    choices = [_needed(columns, sorted(each, key=fullness), cells) for each in (names, names[::-1])]
    (first, points), (second, other_points) = choices
    if not _count(points) == _count(other_points) == _count(_crossed(points, other_points)):
        raise InputError(
            f"The rows can be paired in two ways. Name the axes, as with --axes {','.join(first)} "
            f"or --axes {','.join(second)}."
        )
    return first


def _needed(
    columns: Mapping[str, Groups], order: Sequence[str], cells: Groups
) -> tuple[list[str], Groups]:
    """Drop each column in turn that tells no rows apart which the others do not."""
    following = [cells]
    for name in reversed(order):
        following.append(_crossed(following[-1], columns[name]))
    distinct, needed, points = _count(following.pop()), [], np.zeros_like(cells)
    for name in order:
        if _count(_crossed(points, following.pop())) < distinct:
            needed.append(name)
            points = _crossed(points, columns[name])
    return needed, points


def _is_crossed(column: Groups, others: Groups, arms: Groups, runs: Groups) -> bool:
    """Whether a column varies within seeds as an axis does, and not only where a run was repeated.

    It tells most runs apart, or else it varies in every seed but the extra ones of a single value.
    """
    seeds = _crossed(others, runs)
    cells = _crossed(seeds, arms)
    has_twins = np.bincount(cells) > 1
    rows = pd.DataFrame({"value": column, "others": others, "arm": arms})
    extra = rows[~np.isin(seeds, seeds[has_twins[cells]])]
    if extra.empty:
        return True
    is_regular = has_twins.mean() > 1 / 2 or extra.groupby("others")["value"].nunique().max() == 1
    return bool(is_regular and rows.groupby("value")["arm"].nunique().min() > 1)


def _has_nested_seeds(column: Groups, seeds: Groups) -> bool:
    """Whether each value has all the seeds of every value that has fewer."""
    pairs = pd.DataFrame({"value": column, "seed": seeds}).drop_duplicates()
    rank = pairs["seed"].value_counts().rank(method="first", ascending=False)
    ranks = pairs["seed"].map(rank).groupby(pairs["value"])
    return bool((ranks.max() == ranks.size()).all())


def _groups(table: pd.DataFrame, columns: Sequence[str]) -> Groups:
    groups = np.zeros(len(table), np.intp)
    for name in columns:
        groups = _crossed(groups, pd.factorize(table[name])[0])
    return groups


def _crossed(first: Groups, second: Groups) -> Groups:
    return pd.factorize(first * _count(second) + second)[0]


def _count(groups: Groups) -> int:
    return int(groups.max(initial=0)) + 1
