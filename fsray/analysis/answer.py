"""What a study found, and what to run next, in a few sentences."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from fsray.analysis import wording
from fsray.analysis.cells import groups, mean_accuracy, seen_by, spell, spell_all, values_of
from fsray.analysis.inference import ALPHA
from fsray.analysis.looks import LAST_LOOK
from fsray.analysis.record import StudyRecord
from fsray.analysis.standings import Cells, Standing, standings
from fsray.config.settings import ALL
from fsray.errors import agreeing, counted, first_few

TIES_RULE = (
    "An arm ties with the best unless a paired t test over seeds puts it lower, with "
    f"p < {ALPHA} after Bonferroni's correction. A tie does not show that two arms are equal. The "
    "best of many noisy means overstates that arm a little."
)
_VERDICTS = ("supported", "contradicted", "negligible", "unresolved")
_MOST_TARGETS = 12
_SEEDS_TO_SUGGEST = 30  # where adding seeds spends most of its error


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
    statuses, rounds = Counter(cell.status for cell in record.cells), record.heading.rounds
    if statuses["failed"]:
        yield (
            "Fix the failures and repeat the command, which runs only what is missing. Their "
            "causes are listed under the table."
        )
    elif statuses["unfinished"]:
        yield "Repeat the command, which runs only the unfinished cells."
    seeds, claims = len(record.values["seed"]), record.verdicts.to_dict("records")
    still_open = {
        number: row
        for number, row in enumerate(claims, 1)
        if row["verdict"] == "unresolved" and not row["missing"] and row["seeds"]
    }
    of_images = [n for n, row in still_open.items() if row.get("these_images_p", math.nan) >= 0]
    of_seeds = [n for n, row in still_open.items() if n not in of_images and row["p"] > 0]
    if seeds == 1:
        yield "Add seeds, as with --set seed=0,1,2: one seed allows no test."
    elif of_seeds and rounds and len(rounds.seeds) < LAST_LOOK:
        yield f"Raise --until-resolved above {len(rounds.seeds)}, for {_claims(of_seeds)}."
    elif of_seeds and seeds < LAST_LOOK:
        needed = (still_open[number]["seeds_needed"] for number in of_seeds)
        within_reach = (int(count) for count in needed if count <= LAST_LOOK)
        most = min(max(_SEEDS_TO_SUGGEST, 2 * seeds, *within_reach), LAST_LOOK)
        yield (
            f"Add --until-resolved {most} to the command. It gives more seeds to the cells of "
            f"{_claims(of_seeds)} only, until there is a verdict."
        )
    if of_images:
        yield f"The weights in {_claims(of_images)} are fixed, so add images and not seeds."
    if at_edge := [each.name for each in record.searches if any(each.warnings)]:
        yield f"Widen the range of {first_few(at_edge)}, whose best point lies at its edge."
    if record.is_of_all_classes:
        yield (
            "Label new images with the best arm: fsray predict NEW --support LABELLED --study "
            "FOLDER, where FOLDER holds this report."
        )
    elif not claims and record.varied_arm_axes and seeds > 1:
        yield "State the comparison that matters as a claim, and test it on fresh seeds."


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
    if others and len(groups(best, ["seed"])) == 1:
        yield "With one seed, no test can tell this arm from the others."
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
