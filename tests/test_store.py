import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from fsray import InputError
from fsray.store.keys import key_of
from fsray.store.manifest import Provenance, Report, Work
from fsray.store.store import Store

REPORT = Report(
    key="k",
    kind="features",
    code={},
    settings={},
    parents={},
    inputs={},
    seconds=1,
    finished_at=2,
    work=Work(),
    provenance=Provenance(device="cpu", threads=1, sharing=1, libraries={}, commit="c"),
)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


def publish(store, text, before_publishing=lambda: None):
    with store.attempt("k") as folder:
        (folder / "file").write_text(text)
        before_publishing()
        return store.publish(folder, REPORT)


def test_a_key_does_not_depend_on_the_order_of_fields():
    assert key_of({"a": 1, "b": [2]}) == key_of({"b": [2], "a": 1}) != key_of({"a": 2, "b": [1]})


def test_a_writer_that_fails_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError):
        publish(store, "half", lambda: 1 / 0)
    assert store.find("k") is None
    assert not [path for path in store.root.rglob("*") if path.is_file()]


def test_writers_that_race_all_adopt_one_winner(store):
    barrier = Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        artifacts = list(threads.map(lambda n: publish(store, str(n), barrier.wait), range(8)))
    assert all(artifact == store.get("k") for artifact in artifacts)
    assert list(store.root.glob("artifacts/k/*")) == [artifacts[0].folder]
    assert artifacts[0].is_intact()


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("tent"), lambda path: path.unlink()]
)
def test_damage_is_noticed(store, damage):
    artifact = publish(store, "text")
    damage(artifact.folder / "file")
    assert not artifact.is_intact()


@pytest.mark.parametrize("content", ["", '{"format": 1', '{"format": 1}', "[]"])
def test_a_damaged_manifest_gives_way_to_a_new_attempt(store, content):
    publish(store, "old")
    (store.root / "manifests" / "k.json").write_text(content)
    assert store.find("k") is None
    assert (publish(store, "new").folder / "file").read_text() == "new"


def test_a_newer_format_is_refused_and_left_alone(store):
    publish(store, "text")
    (store.root / "manifests" / "k.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="Upgrade fsray"):
        store.find("k")


def test_a_checkpoint_is_not_a_result_and_goes_once_there_is_one(store):
    store.write_checkpoint("k", b"state")
    assert (store.read_checkpoint("k"), store.find("k")) == (b"state", None)
    publish(store, "text")
    assert store.read_checkpoint("k") is None
