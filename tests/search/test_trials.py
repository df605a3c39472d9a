"""Which trials a search runs, on real Optuna, with workers whose timing is drawn at random."""

import errno
import math
import random
from functools import partial
from itertools import count
from statistics import fmean

import optuna
import pytest

from fsray import Range, Search, Study
from fsray.engine.attempts import NO_ROOM, attempt
from fsray.engine.execute import Order, execute
from fsray.engine.job import Observation
from fsray.engine.schedule import PRUNED, Schedule
from fsray.search.steering import SearchSteering
from fsray.study.places import Places

X = {"x": Range(0.0, 1.0)}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def train(seed, x=0.5, y=0.5, arm_number=0, steps=9, kind="a", fails_above=9.0):
    noise = random.Random(f"{seed} {x} {y} {arm_number} {kind}")
    for step in range(1, steps + 1):
        if x > fails_above and step == min(steps, 2):
            raise ValueError("diverged")
        yield {"val": -abs(x - 0.6) - abs(y - 0.2) - 1 / step + noise.gauss(0, 0.05), "test": 0}


def study_of(space=X, axes=None, settings=None, **options):
    search = Search(space, **{"metric": "val", "trials": 5} | options)
    given = {"axes": axes or {}, "settings": settings or {}}
    return Study("own", function=train, metric="test", search=search, **given)


class Workers:
    """Runs a study's searches, each time advancing a stage that is drawn at random by one step."""

    def __init__(self, study, out, count=1, seed=0, **settings):
        out.mkdir(exist_ok=True)
        self.places = Places.of(None, out, None)
        self.places.create()
        self.searches = study._planner("demo", settings, self.places, print, False).searches
        self.schedule, self.count, self.random = Schedule({}), count, random.Random(seed)
        self.jobs = self.searches._jobs(lambda *_: None)
        self.steering = SearchSteering(self.jobs, self.schedule, self.places.store, lambda: count)
        self.busy = []

    def run(self, most_steps=None):
        running = {}
        for step in count():
            self.steering.refill()
            while len(running) < self.count and (node := self.schedule.take()):
                running[node.key] = node, train(**dict(node.stage.settings)), []
            if not running or step == most_steps:
                break
            self.busy.append(len(running))
            key = self.random.choice(list(running))
            if self._is_over(*running[key]):
                del running[key]
        for job in self.jobs if most_steps is None else ():
            job.history.close()
        return self.searches.records()

    def _is_over(self, node, rows, curve):
        key, schedule, store = node.key, self.schedule, self.places.store
        try:
            curve.append(next(rows)["val"])
        except StopIteration:
            attempt(partial(execute, Order.of(node), store), store, key, is_watched=True)
            schedule.finish(key)
        except ValueError as error:
            schedule.diverged.add(key)
            schedule.fail(key, str(error))
        else:
            if not self.steering.should_stop(key, Observation({"val": curve.copy()}, len(curve))):
                return False
            schedule.stopped.add(key)
            schedule.fail(key, PRUNED)
        return True


def facts(records):
    return [[(e.point, e.state, e.score, e.curve, e.work) for e in each.trials] for each in records]


STUDIES = {
    "alone": {"space": X | {"y": Range(0.0, 1.0)}},
    "failures": {"settings": {"fails_above": 0.55}},
    "pooled": {"axes": {"arm_number": [0, 1, 2]}, "trials": 8},
    "seeds": {"seeds": 2, "trials": 8},
    "no curve": {"settings": {"steps": 1}, "trials": 9},
    "lengths": {"space": X | {"steps": Range(2, 12)}},
}


@pytest.mark.parametrize("name", STUDIES)
def test_trials_are_the_same_with_any_workers_and_after_kills(name, tmp_path):
    study = study_of(**STUDIES[name])
    records = Workers(study, tmp_path / "one").run()
    assert facts(Workers(study, tmp_path / "many", 5).run()) == facts(records)
    for seed, steps in enumerate((3, 7, 20, 11)):
        Workers(study, tmp_path / "killed", 3, seed).run(steps)
    (tmp_path / "killed" / "optuna.db").unlink()  # the store's copy may be behind
    Workers(study, tmp_path / "killed", 2).run(9)
    again = Workers(study, tmp_path / "killed", 2)
    assert (facts(again.run()), again.searches.are_done()) == (facts(records), True)


def test_the_budget_is_epochs_and_pruning_buys_points(tmp_path):
    workers = Workers(study_of(trials=8), tmp_path)
    (search,) = workers.run()
    epochs = sum(len(trial.curve) for trial in search.trials)
    assert 7 * 9 < epochs <= 8 * 9
    assert epochs == len(workers.busy) - search.count("complete")  # each ends in one more step
    assert sum(trial.work for trial in search.trials) == pytest.approx(epochs / 9)
    assert {(e.state, len(e.curve)) for e in search.trials} == {
        ("pruned", 1),
        ("pruned", 3),
        ("complete", 9),
    }
    assert all(sum(e.costs.values(), type(search.cost)()).seconds for e in search.trials)
    (plain,) = Workers(study_of(trials=8, pruner="none"), tmp_path).run()
    assert len(search.trials) > 2 * plain.count("complete") == 16


@pytest.mark.parametrize(("pruner", "factor", "least"), [("halving", 3, 3), ("median", 2, 3)])
def test_it_prunes_as_a_plain_optuna_loop_does(pruner, factor, least, tmp_path):
    steps = {"halving": 27, "median": 24}[pruner]
    (search,) = Workers(study_of(settings={"steps": steps}, pruner=pruner), tmp_path, 3).run()
    halving = optuna.pruners.SuccessiveHalvingPruner(least, factor)
    plain, lengths = optuna.create_study(direction="maximize", pruner=halving), []
    for record in search.trials:
        trial = plain.ask()
        for step, row in enumerate(train(1000, **record.point, steps=steps), 1):
            trial.report(row["val"], step)
            if step < steps and trial.should_prune():
                break
        lengths.append(step)
    assert [len(each.curve) for each in search.trials] == lengths


def test_workers_stay_busy(tmp_path):
    workers = Workers(study_of(trials=16), tmp_path, 3)
    workers.run()
    assert fmean(workers.busy) > 2.5


def test_a_higher_budget_goes_on_and_a_lower_one_gives_what_it_gave(tmp_path):
    study = study_of(axes={"arm_number": [0, 1]})
    low = facts(Workers(study, tmp_path / "a").run())
    high = facts(Workers(study, tmp_path / "a", **{"search.trials": 8}).run())
    assert high == facts(Workers(study, tmp_path / "b", **{"search.trials": 8}).run()) != low
    lower = Workers(study, tmp_path / "b")
    assert (facts(lower.run()), lower.busy) == (low, [])


def test_a_point_to_try_first_is_never_pruned(tmp_path):
    first = [{"x": x} for x in (0.6, 0.5, 0.55, 0.0)]
    (search,) = Workers(study_of(first=first, trials=6), tmp_path).run()
    assert [(e.point, e.state) for e in search.trials[:4]] == [(e, "complete") for e in first]


def test_every_arm_tries_the_same_pool_in_whatever_order_they_stand(tmp_path):
    def run(arms, **options):
        study = study_of(axes={"arm_number": arms}, trials=6, **options)
        return {e.cells[0]["arm_number"]: e for e in Workers(study, tmp_path / str(arms)).run()}

    def early_best(search):
        spent = [sum(e.work for e in search.trials[:at]) for at in range(len(search.trials))]
        early = (e for e, before in zip(search.trials, spent, strict=True) if before < 3)
        return max((e for e in early if e.score is not None), key=search.worth).point["x"]

    searches, turned = run([0, 1, 2]), run([2, 0, 1])
    assert facts(searches.values()) == facts(turned[arm] for arm in searches)
    pool = set(map(early_best, searches.values()))
    tried = [{trial.point["x"] for trial in each.trials} for each in searches.values()]
    assert (len(pool), set.intersection(*tried)) == (3, pool)
    alone = run([0, 1, 2], share=False)
    assert facts([alone[1]]) == facts(run([1]).values())


def test_a_pool_lends_only_the_settings_that_searches_have_in_common(tmp_path):
    options = {"metric": "val", "trials": 6}
    searches = [
        Search(X | {"y": Range(0.0, 1.0)}, arm={"arm_number": 0}, **options),
        Search(X, arm={"arm_number": 1}, **options),
    ]
    study = Study(
        "own", function=train, metric="test", axes={"arm_number": [0, 1]}, search=searches
    )
    both, one = Workers(study, tmp_path).run()
    assert len({e.point["x"] for e in both.trials} & {e.point["x"] for e in one.trials}) == 2
    assert (both.keys, one.keys) == (["x", "y"], ["x"])


def test_each_kind_of_dimension_is_drawn_within_its_bounds(tmp_path):
    space = {
        "x": Range(0, 0.75, step=0.1),
        "arm_number": Range(8, 30, step=8),
        "kind": {"a": {"y": Range(1e-6, 1, log=True)}, "b": {"y": Range(2.0, 3.0)}, "c": {}},
    }
    (search,) = Workers(study_of(space, trials=20, pruner="none", parallel=20), tmp_path).run()
    points = [trial.point for trial in search.trials]
    assert {each["x"] for each in points} <= {0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7}
    assert {each["arm_number"] for each in points} == {8, 16, 24}
    ys = {kind: [e.get("y") for e in points if e["kind"] == kind] for kind in "abc"}
    assert 1e-6 <= min(ys["a"]) < 1e-2 < 2 <= min(ys["b"])
    assert set(ys["c"]) == {None}


def test_a_setting_under_one_choice_keeps_its_own_value_under_another(tmp_path):
    space = {"x": [0.6], "kind": {"a": {"y": Range(2.0, 3.0)}, "b": {}}}
    (search,) = Workers(study_of(space, settings={"y": 0.2}), tmp_path).run()
    assert search.best.score == list(train(1000, 0.6, 0.2, kind="b"))[-1]["val"]


@pytest.mark.parametrize(
    ("given", "values"),
    [
        (Range(0.0, 1.0, step=1 / 3), [0, 1 / 3, 2 / 3, 1]),
        (Range(-0.2, 0.1, step=0.1), [-0.2, -0.1, 0, 0.1]),
    ],
)
def test_a_stepped_range_has_each_of_its_values(given, values, tmp_path):
    (search,) = Workers(study_of({"x": given}, first=[{"x": 0.0}]), tmp_path).run()
    assert sorted(trial.point["x"] for trial in search.trials) == pytest.approx(values, abs=1e-11)


def test_a_pool_does_not_depend_on_how_work_is_summed(tmp_path, monkeypatch):
    """Python 3.12's `sum` rounds less than a loop does."""
    study = study_of(axes={"arm_number": [0, 1]}, trials=7)
    plain = facts(Workers(study, tmp_path / "a").run())
    monkeypatch.setattr("fsray.search.trials.sum", math.fsum, raising=False)
    assert facts(Workers(study, tmp_path / "b").run()) == plain


def test_no_computation_is_paid_for_twice_and_a_small_space_is_tried_whole(tmp_path):
    workers = Workers(study_of({"x": [0.1, 0.6], "kind": ["a", "b"]}, trials=20), tmp_path)
    (search,) = workers.run()
    assert len({tuple(e.point.values()) for e in search.trials}) == search.count("complete") == 4
    assert (len(search.trials), search.budget, workers.searches.are_done()) == (4, 20, True)
    (tmp_path / "optuna.db").unlink()
    plan = study_of({"x": [0.1, 0.6], "kind": ["a", "b"]}, trials=20).plan(out=tmp_path)
    assert [(each["done"], each["points"]) for each in plan["searches"]] == [(20, 4)]


def test_a_point_that_is_not_pruned_gets_the_mean_of_its_seeds_and_pays_for_each(tmp_path):
    (search,) = Workers(study_of(seeds=3, trials=9), tmp_path).run()
    for trial in search.scored:
        ends = [list(train(seed, **trial.point))[-1]["val"] for seed in (1000, 1001, 1002)]
        assert (trial.score, trial.work, len(trial.costs)) == (pytest.approx(fmean(ends)), 3, 3)
    assert {len(e.costs) for e in search.trials if e.state == "pruned"} == {1}


@pytest.mark.parametrize("sampler", ["tpe", "gp"])
def test_proposals_leave_a_region_where_trials_fail(sampler, tmp_path):
    trials = {"tpe": 24, "gp": 10}[sampler]
    settings = {"steps": 1, "fails_above": 0.75}
    study = study_of(settings=settings, trials=trials, sampler=sampler, parallel=1)
    (search,) = Workers(study, tmp_path).run()
    assert 0 < search.count("failed") <= trials / 3
    assert math.isclose(search.best.point["x"], 0.6, abs_tol=0.1)


def test_a_long_curve_is_kept_whole_with_few_reports(tmp_path):
    workers = Workers(study_of(settings={"steps": 500}, trials=1), tmp_path)
    (search,) = workers.run()
    assert len(workers.jobs[0].history.trials[0].intermediate_values) < 110
    assert search.trials[0].curve == [
        row["val"] for row in train(1000, **search.best.point, steps=500)
    ]


@pytest.mark.parametrize(
    ("error", "second"), [("Out of memory.", ["failed"]), (f"{errno.ENOSPC}. {NO_ROOM}", [])]
)
def test_a_trial_stays_open_after_a_fault_and_fails_with_a_second_but_for_a_full_disk(
    error, second, tmp_path
):
    for outcome in ([], second):
        workers = Workers(study_of(trials=1), tmp_path)
        workers.steering.refill()
        workers.schedule.fail(workers.schedule.take().key, error)
        (search,) = workers.run()
        assert [trial.state for trial in search.trials] == outcome
        assert bool(workers.steering.faults) == (not outcome)
