"""One suite for every place that a store can be."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from helpers import S3_LOGIN

from fsray import InputError, StageError
from fsray.store.cache import make_room
from fsray.store.garbage import delete_garbage, find_garbage
from fsray.store.keys import key_of
from fsray.store.logbook import Logbook, read_runs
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


@pytest.fixture(params=["disk", "disk with a cache", "s3"])
def store(request, tmp_path, monkeypatch):
    if request.param == "disk with a cache":
        monkeypatch.setenv("FSRAY_CACHE", str(tmp_path / "cache"))
    on_s3 = request.param == "s3"
    store = Store(request.getfixturevalue("bucket") + "/a b" if on_s3 else tmp_path / "a b")
    store.create()
    return store


@pytest.fixture
def other_node(store, tmp_path, monkeypatch):
    monkeypatch.setenv("FSRAY_CACHE", str(tmp_path / "other"))
    return Store(str(store))


def names(store, folder):
    return sorted(entry.name for entry in store.files.list(folder))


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
    assert names(store, "") == ["store.json"]
    assert not list(store.root.glob("artifacts/k/*"))


def test_writers_that_race_all_adopt_one_winner(store):
    barrier = Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        artifacts = list(threads.map(lambda n: publish(store, str(n), barrier.wait), range(8)))
    assert all(artifact == store.get("k") for artifact in artifacts)
    assert names(store, "artifacts") == [f"{artifacts[0].prefix}/file"]
    assert store.is_intact(artifacts[0])


@pytest.mark.parametrize("content", [b"tent", b"te", None])
def test_damage_is_noticed_and_never_handed_to_a_stage(store, other_node, content):
    artifact = publish(store, "text")
    name = f"{artifact.prefix}/file"
    store.files.write(name, content) if content else store.files.delete(name)
    assert not store.is_intact(artifact)
    with pytest.raises(StageError, match="missing or altered"):
        other_node.fetch(other_node.get("k"))


@pytest.mark.parametrize("size", [4, 2**23 + 1], ids=["whole", "in parts"])
def test_a_node_fetches_once_and_mends_its_own_copy(store, other_node, size):
    artifact, text = publish(store, "x" * size), "x" * size
    with ThreadPoolExecutor(4) as threads:
        (copy,) = set(threads.map(lambda _: other_node.fetch(other_node.get("k")), range(4)))
    assert copy != artifact.folder
    (copy / "file").write_text("torn off")
    assert (other_node.fetch(other_node.get("k")) / "file").read_text() == text
    store.files.delete(f"{artifact.prefix}/file")
    later_worker = Store(str(store))
    assert (later_worker.fetch(later_worker.get("k")) / "file").read_text() == text


def test_a_full_cache_drops_only_what_has_gone_unused(store, other_node, monkeypatch):
    publish(store, "text")
    copy = other_node.fetch(other_node.get("k"))
    usage = shutil.disk_usage(copy)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    make_room(other_node.root)
    assert (copy / "file").exists()
    os.utime(copy, (0, 0))
    make_room(other_node.root)
    assert not (copy / "file").exists()
    assert (other_node.fetch(other_node.get("k")) / "file").read_text() == "text"


def test_a_store_travels_to_a_worker_as_its_address_alone(store):
    publish(store, "text")
    packed = pickle.dumps(store)
    assert not [secret for secret in S3_LOGIN.values() if secret.encode() in packed]
    assert pickle.loads(packed).get("k").manifest == store.get("k").manifest


@pytest.mark.parametrize("content", [b"", b'{"format": 1', b'{"format": 1}', b"[]", b"\xff"])
def test_a_damaged_manifest_gives_way_to_a_new_attempt(store, content):
    publish(store, "old")
    store.files.write("manifests/k.json", content)
    assert store.find("k") is None
    assert (store.fetch(publish(store, "new")) / "file").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "use"), [("manifests/k.json", Store.find_all), ("store.json", Store.create)]
)
def test_a_newer_format_is_refused_and_left_alone(store, name, use):
    publish(store, "text")
    store.files.write(name, newer := json.dumps({"format": 2}).encode())
    with pytest.raises(InputError, match=r"store format 2.*Upgrade fsray"):
        use(store)
    assert store.files.read(name) == newer


def test_garbage_is_what_no_manifest_needs_and_never_episode_results(store):
    kept = f"{publish(store, 'text').prefix}/file"
    leftovers = ["artifacts/j/1/file", "artifacts/k/0/file", "checkpoints/k", "manifests/.draft"]
    precious = ["artifacts/bad/0/file", "artifacts/k/0/episodes.parquet", "manifests/bad.json"]
    for name in (*leftovers, *precious, "checkpoints/j", "mlflow/.db"):
        store.files.write(name, b"x")

    def found(*asked):
        return {each.name for each in find_garbage(store, *asked)} - set(leftovers)

    assert (found(), found(["pretrain"]), found(["features"])) == (set(), set(), {kept})
    assert (found((), {"k", "j"}), found((), set())) == (set(), {kept, "checkpoints/j"})
    before = set(names(store, ""))
    delete_garbage(store, find_garbage(store))
    assert before - set(names(store, "")) == set(leftovers)


def test_a_command_shows_as_running_until_it_ends_or_falls_silent(store):
    with pytest.raises(KeyboardInterrupt), Logbook(store, "study", "demo"):  # noqa: PT012
        (running,) = read_runs(store)
        raise KeyboardInterrupt
    assert (running.state, read_runs(store)[0].state) == ("running", "interrupted")
    (name,) = names(store, "runs")
    for silence, state in ((5, "running"), (500, "killed")):
        elsewhere = {"pid_space": "another", "seen_at": running.seen_at - silence}
        store.files.write(name, running.model_copy(update=elsewhere).model_dump_json().encode())
        assert read_runs(store)[0].state == state


def test_a_checkpoint_is_not_a_result_and_goes_once_there_is_one(store):
    store.write_checkpoint("k", b"state")
    assert (store.read_checkpoint("k"), store.find("k")) == (b"state", None)
    publish(store, "text")
    assert store.read_checkpoint("k") is None
