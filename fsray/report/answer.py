"""What a study found, and what to run next, in a few sentences."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fsray.errors import agreeing, counted, first_few
from fsray.fewshot.settings import ALL
from fsray.report import wording
from fsray.results.cells import (
    groups,
    has_fixed_weights,
    mean_accuracy,
    seen_by,
    spell,
    spell_all,
    values_of,
)
from fsray.results.record import StudyRecord
from fsray.results.standings import Cells, Standing, standings
from fsray.stats.paired import ALPHA, FEWEST_SEEDS
from fsray.stats.sequential import LAST_LOOK, MAIN_LOOK

TIES_RULE = (
    f"An arm ties with the best unless {wording.TEST} put it lower, with "
    f"p < {ALPHA} after Bonferroni's correction. A tie does not show that two arms are equal. The "
    "best of many noisy means overstates that arm a little."
)
_VERDICTS = ("supported", "contradicted", "negligible", "unresolved")
_MOST_TARGETS = 12


def on_claims(record: StudyRecord) -> str:
    verdicts = record.verdicts["verdict"].tolist()
    if len(verdicts) < 2:
        return "".join(f"The study's one claim is {verdict}." for verdict in verdicts)
    counts = Counter(verdicts)
    if len(counts) == 1:
        return (
            f"{'Both' if len(verdicts) == 2 else f'All {len(verdicts)}'} claims are {verdicts[0]}."
        )
    parts = [f"{n} {agreeing(n, 'is')} {v}" for v in _VERDICTS if (n := counts[v])]
    return f"Of {len(verdicts)} claims, {_listed(parts)}."


def on_targets(record: StudyRecord) -> list[tuple[str, str]]:
    """For each target, who is best, and then what qualifies that."""
    # Cells of all classes are ranked by balanced accuracy, in `classes.answers`.
    found = [e for e in standings(record) if e.axes and e.ranked[0][0].experiment.ways != ALL]
    lines = [(_leader(each, record), " ".join(_remarks(each))) for each in found[:_MOST_TARGETS]]
    rest = len(found) - len(lines)
    return lines + [("", f"The table has {counted(rest, 'more target')}.")] * bool(rest)


def next_steps(record: StudyRecord) -> Iterator[str]:
    statuses = Counter(cell.status for cell in record.cells)
    if statuses["failed"]:
        yield (
            "Fix the failures and repeat the command, which runs only what is missing. Their "
            "causes are listed under the table."
        )
    elif statuses["unfinished"]:
        yield "Repeat the command, which runs only the unfinished cells."
    seeds, claims = len(record.values["seed"]), record.verdicts.to_dict("records")
    yield from _for_open_claims(record)
    if seeds == 1:
        yield "Add seeds, as with --set seed=0,1,2,3,4: one seed allows no test."
    if at_edge := [each.name for each in record.searches if any(each.warnings)]:
        yield f"Widen the range of {first_few(at_edge)}, whose best point lies at its edge."
    if record.is_of_all_classes:
        yield (
            "Label new images with the best arm: fsray predict NEW --support LABELLED --study "
            "FOLDER, where FOLDER holds this report."
        )
    elif not claims and record.varied_arm_axes and seeds > 1:
        yield "State the comparison that matters as a claim, and test it on fresh seeds."


def _for_open_claims(record: StudyRecord) -> Iterator[str]:
    """Advice for each open claim. Seeds are added to a test only if it has error left to spend."""
    rounds, rows = record.heading.rounds, record.verdicts.to_dict("records")
    by_remedy = defaultdict(list)
    for number, row in enumerate(rows, 1):
        if row["seeds_needed"] > 0:
            by_remedy[_remedy(row, is_watched=bool(rounds))].append(number)
    if numbers := by_remedy["go on"]:
        yield (
            f"Repeat the command with --until-resolved {MAIN_LOOK}. It gives more seeds to the "
            f"cells of {_claims(numbers)}, and its test allows for that."
        )
    if numbers := by_remedy["new test"]:
        needed = max(rows[number - 1]["seeds_needed"] for number in numbers)
        first = max(map(int, record.values["seed"])) + 1
        yield (
            f"Test {_claims(numbers)} anew on {needed:.0f} fresh seeds, with --set seed=$(seq -s, "
            f"{first} {first + needed - 1:.0f}){' and no --until-resolved' if rounds else ''}, and "
            "report both runs. Adding to seeds that have been tested would raise the chance of a "
            "false verdict."
        )
    if numbers := by_remedy["images"]:
        yield (
            f"Add images for {_claims(numbers)}: other images would move the difference too much "
            "for any number of seeds to settle it."
        )
    if numbers := by_remedy["none"]:
        yield (
            f"A verdict on {_claims(numbers)} would take over {LAST_LOOK} seeds. If so small a "
            "difference does not matter, give the claim a `negligible` or a wider `margin`, and "
            "test it on fresh seeds."
        )


def _remedy(row: Mapping[Any, Any], is_watched: bool) -> str:
    needed, of_images = row["seeds_needed"], row.get("these_images_p", math.nan) >= 0
    if needed > LAST_LOOK:
        return "images" if of_images else "none"
    # Too few seeds for a verdict have spent no error.
    has_error_left = row["seeds"] < (MAIN_LOOK if is_watched else FEWEST_SEEDS)
    return "go on" if has_error_left and not of_images and not needed > MAIN_LOOK else "new test"


def _leader(standing: Standing, record: StudyRecord) -> str:
    best = standing.ranked[0]
    shots = [spell("shots", count) for count in values_of(best, "shots")]
    scope = f"the mean of {_listed(shots)}" if shots[1:] else shots[0]
    if rounds := record.heading.rounds:
        scope += f", {wording.first_seeds(rounds.first)}"
    name, mean = wording.arm_name(best, standing.axes), mean_accuracy(best)
    return f"On {spell_all(standing.task)}, {name} is highest, with {mean:.2f}% ({scope})."


def _remarks(standing: Standing) -> Iterator[str]:
    def names(arms: Sequence[Cells]) -> str:
        return first_few(wording.arm_name(arm, standing.axes) for arm in arms)

    (best, *others), ties = standing.ranked, standing.ties
    seeds = len(groups(best, ["seed"]))
    if others and (seeds == 1 or (seeds < FEWEST_SEEDS and not any(map(has_fixed_weights, best)))):
        yield f"With {counted(seeds, 'seed')}, no test can tell this arm from the others."
    elif len(ties) == 1:
        yield f"It ties with {names(ties)}."
    elif ties and len(ties) == len(others):
        yield f"It ties with all {len(others)} other arms; the next is {names(others[:1])}."
    elif ties:
        yield f"It ties with {len(ties)} of the other {len(others)} arms: {names(ties)}."
    elif others:
        yield f"No arm ties with it; the next is {names(others[:1])}."
    for shots in values_of(best, "shots"):
        at = [[cell for cell in arm if cell.axes["shots"] == shots] for arm in standing.ranked]
        if (leader := max(at, key=mean_accuracy)) is not at[0]:
            yield f"At {spell('shots', shots)} alone, {names([leader])} is highest."
    if saw := seen_by(best):
        yield f"{names([best])} also saw: {', '.join(saw)}."
        if plain := next((arm for arm in others if not any(cell.saw for cell in arm)), None):
            yield f"Without any such help, {names([plain])} has {mean_accuracy(plain):.2f}%."
    if standing.unranked:
        yield f"Not ranked, for lack of results: {names(standing.unranked)}."


def _claims(numbers: Sequence[int]) -> str:
    return f"claim{'s' * (len(numbers) > 1)} {_listed(list(map(str, numbers)))}"


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
