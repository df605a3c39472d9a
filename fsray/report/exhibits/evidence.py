"""The statistics as tables: claims, differences and effects."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fsray.errors import counted
from fsray.report import wording
from fsray.report.table import Block, Table
from fsray.results.cells import CellResult, spell_all
from fsray.results.record import StudyRecord
from fsray.stats.effects import noise
from fsray.stats.paired import ALPHA, FEWEST_SEEDS, why_untested

CLAIMS_RULE = (
    "Each claim compares two arms. Their difference is averaged over the claim's cells within each "
    f"seed. A verdict needs p < {ALPHA} in {wording.TEST}, after Holm's correction over these "
    f"claims. {wording.TEST_NOTE} A claim of no effect is tested against its margin. The "
    "intervals are those of the mean, and are not corrected for the number of claims."
)


def claims_rule(record: StudyRecord) -> str:
    return CLAIMS_RULE + f" {wording.LOOKS_NOTE}" * bool(record.heading.rounds)


def sampling_notes(record: StudyRecord) -> Iterator[str]:
    if record.heading.rounds:
        yield wording.LOOKS_NOTE
    if "these_images_p" in record.differences:
        yield wording.NEW_IMAGES_NOTE


def verdict_line(row: Mapping[Any, Any]) -> str:
    """The effect of a claim and how sure it is, in a sentence or two."""
    parts = []
    if row["seeds"]:
        unit = "points" if row["metric"] == "accuracy" else f"in {row['metric']}"
        effect = f"{wording.signed(row['difference'])} {unit}"
        if row["p"] >= 0:
            effect += f", 95% interval {wording.interval(row['low'], row['high'])}"
            effect += f", margin ±{row['margin']:g}" if row["margin"] > 0 else ""
            effect += f"; Holm's p {wording.p_value(row['p_holm'])} over {row['seeds']} seeds"
        if row["verdict"] != "unresolved":
            effect += f", worst seed {wording.signed(row['worst'])}"
        parts.append(effect)
    parts += _why_open(row)
    if row.get("these_images_p", math.nan) >= 0:
        interval = wording.interval(row["these_images_low"], row["these_images_high"])
        parts.append(f"for these images only, the interval is {interval}")
    if needed := wording.seeds_needed(row["seeds_needed"]):
        parts.append(f"for a difference of this size, a new test would take {needed} seeds")
    parts += [row["remarks"]] if row["remarks"] else []
    return " ".join(f"{part[0].upper()}{part[1:]}." for part in parts)


def _why_open(row: Mapping[Any, Any]) -> Iterator[str]:
    """For a claim whose interval seems to decide it."""
    if row["verdict"] != "unresolved" or not row["p"] >= 0:
        return
    has_margin, excludes_zero = row["margin"] > 0, row["low"] > 0 or row["high"] < 0
    seems = "clears the margin" if has_margin else "excludes zero"
    needs_signs = not row.get("these_images_p", math.nan) >= 0
    clears = not any(row["low"] <= end <= row["high"] for end in (-row["margin"], row["margin"]))
    if needs_signs and row["seeds"] < FEWEST_SEEDS:
        yield f"a verdict needs at least {FEWEST_SEEDS} seeds"
    elif row["p"] >= ALPHA and (clears if has_margin else excludes_zero):
        share = f"{row['agreeing']} of the {row['seeds']} seeds"
        yield f"the interval {seems}, but {share} agreeing is too few for the sign test"
    elif row["p"] < ALPHA:
        yield (
            f"the interval {seems if has_margin or excludes_zero else 'is narrow enough'}, but it "
            f"is of this claim alone: p is {wording.p_value(row['p'])} before the correction for "
            "testing several claims"
        )
    elif excludes_zero and has_margin:
        yield (
            "the interval excludes zero, but the claim is about the margin, which the interval "
            "crosses"
        )


def claims_table(record: StudyRecord) -> Iterator[Table]:
    verdicts = record.verdicts.to_dict("records")
    if not verdicts:
        return
    header = ["claim", "verdict", "effect", "95% interval", "worst seed"]
    header += ["margin", "p (Holm)", "seeds"]
    rows = [
        [
            f"{number}. {row['claim']}",
            row["verdict"],
            wording.signed(row["difference"]),
            wording.interval(row["low"], row["high"]),
            wording.signed(row["worst"]),
            f"±{row['margin']:g}" if row["margin"] > 0 else "",
            wording.p_value(row["p_holm"]),
            str(row["seeds"]),
        ]
        for number, row in enumerate(verdicts, 1)
    ]
    notes = [
        f"Claim {number}, of {row['metric']}: {row['contrast']}"
        + (f"; {row['remarks']}." if row["remarks"] else ".")
        for number, row in enumerate(verdicts, 1)
    ]
    yield Table("Claims", claims_rule(record), [Block("", header, rows, 2)], notes, name="claims")


def differences_table(record: StudyRecord) -> Iterator[Table]:
    differences = record.differences
    if differences.empty:
        return
    axes = [*record.varied_arm_axes, "target"]
    blocks: dict[str, list[tuple[list[str], bool]]] = {}
    for row in differences.to_dict("records"):
        cells = record.by_point[tuple(row[axis] for axis in record.axes)]
        entries = wording.difference_entries(row)
        unpaired = " unpaired" if row["same_episodes"] is False else ""
        entries["episodes alone"] = f"± {row['episode_ci95']:.2f}{unpaired}" if row["seeds"] else ""
        line = [*wording.labels(cells, axes), *entries.values()]
        blocks.setdefault(wording.task_name(cells), []).append((line, row["p_holm"] < ALPHA))
    comparisons = counted(differences["p"].count(), "comparison")
    notes = [
        f"Bold: p < {ALPHA} after Holm's correction for {comparisons}.",
        wording.TEST_NOTE,
        wording.SEEDS_NEEDED_NOTE,
        "Episodes alone: the 95% interval for these trained models. It does not show how the "
        "result would vary if they were trained again. It is unpaired where the arms were tested "
        "on different episodes.",
        *wording.untested_notes(differences),
        *sampling_notes(record),
        *wording.marks_note(record.cells),
    ]
    yield Table(
        "Paired differences",
        f"Accuracy minus that of {spell_all(record.reference)}, in points, by {wording.TEST}.",
        [
            Block(
                title,
                [*axes, *entries],
                [line for line, _ in lines],
                len(axes),
                frozenset((i, len(axes)) for i, (_, is_found) in enumerate(lines) if is_found),
            )
            for title, lines in blocks.items()
        ],
        notes,
        name="differences",
        folded=len(differences) > 16,
    )


def effects_table(record: StudyRecord) -> Iterator[Table]:
    effects = record.effects.to_dict("records")
    if not effects:
        return
    rows = [
        [
            row["term"],
            row["at"],
            wording.signed(row["largest"]),
            f"{row['share']:.1%}",
            wording.p_value(row["p"]),
            wording.p_value(row["p_holm"]),
        ]
        for row in effects
    ]
    header = ["axes", "highest at", "by, in points", "share of variance", "p", "p (Holm)"]
    bold = frozenset((i, 0) for i, row in enumerate(effects) if row["p_holm"] < ALPHA)
    question = "Main effects and two-way interactions of the axes, and the noise beside them."
    block = Block("", header, rows, 2, bold)
    yield Table("Where the variance is", question, [block], list(_effect_notes(record)), "effects")


def _noise_note(record: StudyRecord) -> Iterator[str]:
    """Cells whose seeds differ in other things are not pooled, since their shares differ."""
    grid, cells = record.full_grid[0], record.cells
    scores = record.frame.assign(
        episodes=[len(cell.by_episode.get("accuracy", ())) for cell in cells],
        cause=[_made_by_the_seed(cell) for cell in cells],
    ).loc[grid.index]
    if not (overall := noise(scores, record.axes)):
        return
    seeds = grid["seed"].nunique()
    share = overall.spread**2 * (seeds - 1) / seeds / grid["accuracy"].var(ddof=0)
    yield (
        f"From seed to seed a cell's accuracy has a standard deviation of {overall.spread:.2f} "
        f"points, which is {share:.1%} of all variance."
    )
    for cause, part in scores.groupby("cause", sort=False):
        scope = "Of that" if len(part) == len(scores) else f"In {len(part):,} of the cells"
        if not cause:
            yield f"{scope}, all comes from the episodes, since every seed has the same weights."
        elif found := noise(part, record.axes):
            yield (
                f"{scope}, about {found.episode_share:.0%} comes from drawing episodes and "
                f"{1 - found.episode_share:.0%} from the seed's {cause!s}. More episodes lessen "
                "only the first."
            )


def _made_by_the_seed(cell: CellResult) -> str:
    """Besides its episodes."""
    if cell.timed("train_seconds"):
        return "training"
    is_drawn = any(each.kind == "weights" and "seed" in each.settings for each in cell.stages)
    return " and ".join(
        ["random weights"] * is_drawn + ["adaptation"] * bool(cell.timed("adapt_seconds"))
    )


def _effect_notes(record: StudyRecord) -> Iterator[str]:
    grid, left_out = record.full_grid
    yield from _noise_note(record)
    if grid["seed"].nunique() == 1:
        yield f"There is no test: {why_untested({'seeds': 1})}."
    else:
        yield (
            f"Bold: p < {ALPHA} after Holm's correction over this table, in a repeated-measures "
            "ANOVA over seeds with Greenhouse and Geisser's correction, and in a sign test of the "
            "term's highest value."
        )
    if record.targets:
        yield "With fixed weights, these tests are for these images only."
    yield (
        "A main effect is what one value of an axis adds to the mean. An interaction is what a "
        "pair of values adds beyond their two main effects."
    )
    if left_out:
        names = ", ".join(f"{axis}={value}" for axis, value in left_out)
        yield f"This needs a full grid, so it leaves out {names}, where cells have no result."
