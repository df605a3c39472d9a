"""The papers' table: arms by targets, in a block for each shot count."""

from collections.abc import Iterator, Sequence

from fsray.errors import counted
from fsray.report import wording
from fsray.report.exhibits.evidence import sampling_notes
from fsray.report.exhibits.tuning_gains import tuning_blocks, untuned_failures
from fsray.report.table import Block, Table
from fsray.results.cells import (
    TIME_RATIOS,
    CellResult,
    differ_in_training,
    groups,
    over_seeds,
    seen_by,
    spell_all,
)
from fsray.results.record import StudyRecord
from fsray.results.search_costs import HEADING, SearchCosts
from fsray.settings import Value
from fsray.stats.paired import ALPHA, FEWEST_SEEDS

_ADAPTATION = {"time": "adaptation_overhead", "FLOPs": "adaptation_flops_overhead"}
_TRAINING = {"train time": "train_overhead", "train FLOPs": "train_flops_overhead"}


def accuracy_table(record: StudyRecord) -> Table:
    cells, differences = record.cells, record.differences
    # Without its search, an arm's training would seem cheaper than it was.
    shows_training = differ_in_training(cells) and not record.searches
    offered = _ADAPTATION | (_TRAINING if shows_training else {})
    costs = {
        heading: metric
        for heading, metric in offered.items()
        if any(metric in cell.metrics for cell in cells)
    }
    above = differences[(differences["p_holm"] < ALPHA) & (differences["difference"] > 0)]
    better = set(above[record.axes].itertuples(index=False, name=None))
    blocks = [_block(record, group, costs, better) for group in groups(cells, ["shots"]).values()]
    blocks += tuning_blocks(record)
    heading = record.heading
    notes = [*_legend(record, costs), *filter(None, [heading.protocol_note]), *record.notes]
    notes += _failures(cells)
    notes += untuned_failures(record)
    return Table(heading.title, heading.question, blocks, notes)


def _block(
    record: StudyRecord,
    cells: Sequence[CellResult],
    costs: dict[str, str],
    better: set[tuple[Value, ...]],
) -> Block:
    arm_axes, targets = record.arm_axes, record.values["target"]
    rows: list[list[str]] = []
    searched = [SearchCosts(record)] if record.searches else []
    bold, shows_seen = set(), any(cell.saw for cell in record.cells)
    for arm in groups(cells, arm_axes).values():
        row, by_target = wording.labels(arm, arm_axes), groups(arm, ["target"])
        for seeds in (by_target.get((target,), []) for target in targets):
            if seeds and seeds[0].at(record.axes) in better:
                bold.add((len(rows), len(row)))
            is_short = 0 < len(seeds) < len(record.values["seed"])
            count = f" (n={len(seeds)})" if is_short else ""
            row.append(wording.entry(seeds) + count + wording.device_mark(seeds))
        even = [cell for cell in arm if cell.axes["seed"] in record.first_round.values["seed"]]
        if len(targets) > 1:  # over fewer targets it would not compare with the other rows'
            row.append(wording.entry(even) if len(by_target) == len(targets) else wording.ABSENT)
        for metric in costs.values():
            if metric in TIME_RATIOS:
                row += wording.ratio_entries(even, metric)
            else:
                row.append(wording.entry(even, metric) if over_seeds(even, metric) else "")
        row += (each.entry(even) for each in searched)
        rows.append(row + [", ".join(seen_by(arm))] * shows_seen)
    title = wording.task_name(cells) + ("" if arm_axes else wording.mark(cells))
    header = [*arm_axes, *map(str, targets), *["mean"] * (len(targets) > 1)]
    for heading, metric in costs.items():
        header += [heading, f"{heading}, 95%"] if metric in TIME_RATIOS else [heading]
    header += (HEADING for _ in searched)
    return Block(title, header + ["also saw"] * shows_seen, rows, len(arm_axes), frozenset(bold))


def _legend(record: StudyRecord, costs: dict[str, str]) -> Iterator[str]:
    cells, seeds = record.cells, len(record.values["seed"])
    episodes = wording.episode_counts(cells)
    if seeds > 1:
        yield f"Accuracy in percent: mean ± standard deviation over {seeds} seeds of {episodes}."
    else:
        yield (
            f"Accuracy in percent ± the 95% interval over {episodes}. With one seed it leaves "
            "out the variance of training, so it does not show that one arm beats another."
        )
    if tests := record.differences["p"].count():
        yield (
            f"Bold: above {spell_all(record.reference)} by {wording.TEST}, "
            f"p < {ALPHA} after Holm's correction for {counted(tests, 'comparison')}."
        )
        if seeds < FEWEST_SEEDS and "these_images_p" not in record.differences:
            yield f"No entry can pass that with fewer than {FEWEST_SEEDS} seeds."
    yield from sampling_notes(record)
    if rounds := record.heading.rounds:
        yield (
            "An entry with fewer seeds shows their number as n. Costs, effects and most figures "
            f"use only the {wording.first_seeds(rounds.first)}, which every entry has."
        )
    if len(record.values["target"]) > 1:
        yield "Mean: over the targets within each seed, and then over the seeds."
    yield from wording.marks_note(cells)
    if wording.device_mark(cells):
        yield (
            f"{wording.OTHER_DEVICE_NOTE} Each rounds in its own way, which adds noise to "
            "the difference between the arms."
        )
    if any(cell.saw for cell in cells):
        yield wording.SAW_NOTE
    if costs:
        training = " (or of base training, in the 'train' columns)" * ("train FLOPs" in costs)
        yield (
            f"Time and FLOPs: the cost of adaptation and evaluation{training} relative to the "
            "baseline arm, averaged over targets and seeds. Time also depends on how busy the "
            "machine was; FLOPs do not."
        )
    if record.searches:
        yield SearchCosts(record).note
    if TIME_RATIOS.keys() & costs.values():
        yield wording.TIME_RATIO_NOTE
    if any(
        flops in cell.metrics and time not in cell.metrics
        for time, flops in (_ADAPTATION.values(), _TRAINING.values())
        if flops in costs.values()
        for cell in cells
    ):
        yield (
            "Time is left out for a seed in which an arm and the baseline arm were not timed "
            f"alike. Both must be run {wording.TIMED_ALIKE}. To time everything again, give the "
            "study an empty --storage."
        )


def _failures(cells: Sequence[CellResult]) -> Iterator[str]:
    failed = (cell for cell in cells if cell.status == "failed")
    # Each has a log of its own, whose address follows the cause.
    for group in groups(failed, lambda cell: cell.error.partition(" Its output")[0]).values():
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        yield f"Failed: {group[0].name}{others}. {group[0].error}"
