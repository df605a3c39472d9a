"""The contract suite: every built-in step keeps it, and it sees a step that does not."""

import json
import os

import pytest
import torch
from helpers import fsray_command

import fsray
from fsray import register
from fsray.fewshot.contract.promises import PROMISES
from fsray.fewshot.methods.choice import Choice
from fsray.fewshot.methods.method import available_steps
from fsray.fewshot.stages import adapt
from fsray.presets import AUTHORS_FORMS, DEMO
from fsray.study.places import Places

LABELS, OTHER_QUERIES, ORDER, WORKERS, KILL, KEYS = PROMISES


def broken(rows):
    return {step: set(own["promise"]) for step, own in rows[~rows["kept"]].groupby("step")}


@pytest.mark.slow
def test_every_built_in_step_keeps_every_promise():
    rows = fsray.check_steps()
    assert rows[~rows["kept"]].to_dict("records") == []
    assert len(rows) == len(available_steps()) * (1 + len(PROMISES))


def test_a_head_is_transductive_only_where_the_setting_that_it_names_is_on(tmp_path):
    @register.head(transductive="centre")
    def centring(support, labels, query, centre: bool = True):
        query = query - query.mean(dim=0) if centre else query
        return query @ support.T @ torch.nn.functional.one_hot(labels).float()

    study = fsray.Study(
        "marks",
        settings={"method": "centring"},
        components=["centring.centre"],
        presets={"demo": DEMO},
    )
    plan = study._planner("demo", (), Places.of(None, tmp_path, None), print, False).plan()
    marks = {cell.axes["arm"]: cell.node.stage.step.step.is_transductive for cell in plan.cells}
    assert marks == {"no centring.centre": False, "full": True}


@pytest.mark.slow
def test_a_step_that_breaks_a_promise_is_found(monkeypatch):
    monkeypatch.setattr(torch, "updates", [], raising=False)

    @register.head(transductive=True)
    def by_place(support, labels, query):
        return torch.eye(3)[torch.arange(len(query)) % 3]

    @register.head
    def sly(support, labels, query):
        """It lets the other queries in only where they are all one image."""
        alike = len(query.unique(dim=0)) == 1
        return query[:, :3] * (2 if alike else 1)

    @register.adaptation
    def by_process(encoder, batches):
        encoder.mean += os.getpid() % 1000 / 1e4

    @register.training
    def counting(model, images, labels):
        updates = vars(torch).setdefault("updates", [])  # a library is in no copy of the step
        updates.extend([1] * (len(images) > 8))  # which planning's few images do not show
        return model(images).square().mean() * (1 + len(updates) % 7)

    @register.adaptation
    def peeking(encoder, batches):
        encoder.mean += 0.01 * batches.bank.labels[batches.indices[:5]].dot(range(5))

    @register.head
    def failing(support, labels, query):
        raise ValueError("on purpose")

    assert "peeking" not in broken(fsray.check_steps("peeking"))
    monkeypatch.setattr(adapt, "replace", lambda bank, labels: bank)  # the labels stay
    found = broken(fsray.check_steps())
    assert found.pop("counting") >= {ORDER, WORKERS, KILL}
    assert LABELS in found.pop("peeking")
    assert found == {
        "by_place": {LABELS},
        "sly": {OTHER_QUERIES},
        "by_process": {WORKERS},
        "failing": {"it runs"},
    }


def test_the_authors_graph_reads_its_queries_labels_from_their_order():
    assert broken(fsray.check_steps("gnn", set=["transductive=true"])) == {"gnn": {LABELS}}


@pytest.mark.slow
def test_the_authors_other_forms_keep_every_promise():
    forms = AUTHORS_FORMS | {"episodic.auxiliary": "all"}
    assert (
        broken(fsray.check_steps("matchingnet", "relationnet", "maml", "startup", set=forms)) == {}
    )


def test_a_setting_that_misses_the_key_is_found(monkeypatch):
    monkeypatch.setattr(Choice, "keyed_settings", property(lambda _: {}))
    assert broken(fsray.check_steps("logistic")) == {"logistic": {KEYS}}


@pytest.mark.parametrize("kind", ["training", "adaptation", "head"])
@pytest.mark.slow
def test_a_new_study_starts_from_each_kind_of_step(kind, tmp_path):
    assert fsray_command("new", tmp_path / f"my_{kind}", "--step", kind).exit_code == 0
    file = tmp_path / f"my_{kind}.py"
    listed = json.loads(fsray_command("list", file, "--json").stdout)["steps"]
    ((name, settings),) = [
        (e["name"], e["settings"]) for e in listed if e["own"] and e["kind"] == kind
    ]
    assert f"{next(iter(settings))}=" in fsray_command("list", file).stdout
    plan = json.loads(fsray_command("run", file, "--plan", "--json", "--out", tmp_path).stdout)
    if kind != "training":
        assert name in plan["axes"]["method"]
    else:
        assert plan["axes"]["arm"] == ["none", "no Smoothing", "no AdaBN", "full"]
        checked = fsray_command("check", file)
        assert (checked.exit_code, checked.stdout.count("kept")) == (0, 1 + len(PROMISES))


def test_the_command_fails_on_a_broken_promise_and_refuses_a_file_without_steps(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import fsray\n")
    assert fsray_command("check", file).exit_code == 2
    assert fsray_command("check", "--step", "adabm").exit_code == 2
    file.write_text(
        "import fsray\n@fsray.register.head\ndef odd(s, y, q):\n    return q[:, 9000]\n"
    )
    checked = fsray_command("check", file)
    assert (checked.exit_code, "mine.py, line 4" in checked.stdout) == (1, True)


def test_the_list_says_what_each_step_sees():
    sees = {
        e["name"]: e["sees"] for e in json.loads(fsray_command("list", "--json").stdout)["steps"]
    }
    assert sees["adabn"] == ["unlabelled target images"]
    assert sees["startup"] == ["unlabelled target images", "the labelled source"]
    assert "the other queries, with transductive=true" in sees["maml"]
