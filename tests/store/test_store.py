"""One suite for every place that a store can be."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
from helpers import S3_LOGIN
from synthetic import KEY, REPORT

from fsray import InputError, StageError
from fsray.fewshot.parts.values import default_settings, parse_value
from fsray.store.cache import make_room
from fsray.store.garbage import delete_garbage, find_garbage
from fsray.store.keys import OFF, key_of, stage_key
from fsray.store.logbook import Logbook, read_runs
from fsray.store.store import Store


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
    with store.attempt(KEY) as folder:
        (folder / "file").write_text(text)
        before_publishing()
        return store.publish(folder, REPORT)


def test_a_key_holds_the_settings_that_are_on_and_all_those_of_a_users_part():
    def key(**settings):
        return stage_key({"kind": "pretrain", "code": {}, "parents": {}, "settings": settings})

    gained = {"smoothing": 0.0, "mix": "none", "ema": False, "teacher": None}
    assert key(train={"lr": 1}) == key(train={"lr": 1, **gained}, new_step=gained)
    assert key(train={"lr": 1}) != key(train={"lr": 1, "smoothing": 0.1})
    zero, none = ({"code": KEY, "settings": {"limit": each}} for each in (0, "none"))
    assert key(own_method=zero) != key(own_method=none)


def test_no_setting_has_two_values_that_a_key_leaves_out():
    def takes(name, value):
        with suppress(InputError):
            return parse_value(name, value) in OFF
        return False

    assert not [name for name in default_settings() if takes(name, 0) and takes(name, "none")]


def test_a_folder_of_the_users_with_the_names_of_a_store_is_left_as_it_is(tmp_path):
    theirs = ("manifests/app.json", "runs/first.json", "outlines/a.json", "searches/b.json")
    files = Store(tmp_path).files
    for name in theirs:
        files.write(name, b'{"format": 1, "key": "a"}')
    Store(tmp_path).create()
    assert set(map(files.read, theirs)) == {b'{"format": 1, "key": "a"}'}


def test_a_key_does_not_depend_on_the_order_of_fields():
    assert key_of({"a": 1, "b": [2]}) == key_of({"b": [2], "a": 1}) != key_of({"a": 2, "b": [1]})


def test_a_writer_that_fails_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError):
        publish(store, "half", lambda: 1 / 0)
    assert store.find(KEY) is None
    assert names(store, "") == ["store.json"]
    assert not list(store.root.glob(f"artifacts/{KEY}/*"))


def test_writers_that_race_all_adopt_one_winner(store):
    barrier = Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        artifacts = list(threads.map(lambda n: publish(store, str(n), barrier.wait), range(8)))
    assert all(artifact == store.get(KEY) for artifact in artifacts)
    assert names(store, "artifacts") == [f"{artifacts[0].prefix}/file"]
    assert store.is_intact(artifacts[0])


@pytest.mark.parametrize("content", [b"tent", b"te", None])
def test_damage_is_noticed_and_never_handed_to_a_stage(store, other_node, content):
    artifact = publish(store, "text")
    name = f"{artifact.prefix}/file"
    store.files.write(name, content) if content else store.files.delete(name)
    assert not store.is_intact(artifact)
    with pytest.raises(StageError, match="missing or altered"):
        other_node.fetch(other_node.get(KEY))


@pytest.mark.parametrize("size", [4, 2**23 + 1], ids=["whole", "in parts"])
def test_a_node_fetches_once_and_mends_its_own_copy(store, other_node, size):
    artifact, text = publish(store, "x" * size), "x" * size
    with ThreadPoolExecutor(4) as threads:
        (copy,) = set(threads.map(lambda _: other_node.fetch(other_node.get(KEY)), range(4)))
    assert copy != artifact.folder
    (copy / "file").write_text("torn off")
    assert (other_node.fetch(other_node.get(KEY)) / "file").read_text() == text
    store.files.delete(f"{artifact.prefix}/file")
    later_worker = Store(str(store))
    assert (later_worker.fetch(later_worker.get(KEY)) / "file").read_text() == text


def test_a_full_cache_drops_only_what_has_gone_unused(store, other_node, monkeypatch):
    publish(store, "text")
    copy = other_node.fetch(other_node.get(KEY))
    usage = shutil.disk_usage(copy)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    make_room(other_node.root)
    assert (copy / "file").exists()
    (theirs := other_node.root / "artifacts/exp1/run1").mkdir(parents=True)
    (theirs / "file").touch()
    for folder in (copy, theirs):
        os.utime(folder, (0, 0))
    make_room(other_node.root)
    assert [(folder / "file").exists() for folder in (copy, theirs)] == [False, True]
    assert (other_node.fetch(other_node.get(KEY)) / "file").read_text() == "text"


def test_a_store_travels_to_a_worker_as_its_address_alone(store):
    publish(store, "text")
    packed = pickle.dumps(store)
    assert not [secret for secret in S3_LOGIN.values() if secret.encode() in packed]
    assert pickle.loads(packed).get(KEY).manifest == store.get(KEY).manifest


@pytest.mark.parametrize("content", [b"", b'{"format": 1', b'{"format": 1}', b"[]", b"\xff"])
def test_a_damaged_manifest_gives_way_to_a_new_attempt(store, content):
    publish(store, "old")
    store.files.write(f"manifests/{KEY}.json", content)
    assert store.find(KEY) is None
    assert (store.fetch(publish(store, "new")) / "file").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "use"), [(f"manifests/{KEY}.json", Store.find_all), ("store.json", Store.create)]
)
def test_a_newer_format_is_refused_and_left_alone(store, name, use):
    publish(store, "text")
    store.files.write(name, newer := json.dumps({"format": 3}).encode())
    with pytest.raises(InputError, match=r"store format 3.*Upgrade fsray"):
        use(store)
    assert store.files.read(name) == newer


def test_garbage_is_what_fsray_wrote_and_no_manifest_needs(store):
    done, begun, damaged, attempt = KEY, "b" * 64, "a" * 64, "0" * 32
    kept = f"{publish(store, 'text').prefix}/file"
    leftovers = [
        *(f"artifacts/{key}/{attempt}/file" for key in (done, begun)),
        *(f"checkpoints/{done}", f"manifests/.{attempt}", f"leases/{begun}"),
    ]
    precious = [
        *(f"artifacts/{damaged}/{attempt}/file", f"manifests/{damaged}.json"),
        f"artifacts/{done}/{attempt}/episodes.parquet",
    ]
    users = [
        *("artifacts/exp1/run1/best.pt", f"artifacts/1/{attempt}/model.pt", f"{kept}.notes"),
        *("checkpoints/my_model.pt", "checkpoints/.gitkeep", f"checkpoints/{done}.pt"),
        *("logs/train.txt", "leases/office.pdf", "runs/a/.hydra", "mlflow/.db"),
    ]
    for name in (*leftovers, *precious, *users, checkpoint := f"checkpoints/{begun}"):
        store.files.write(name, b"x")

    def found(*asked):
        return {each.name for each in find_garbage(store, *asked)} - set(leftovers)

    assert (found(), found(["pretrain"]), found(["features"])) == (set(), set(), {kept})
    assert (found((), {done, begun}), found((), set())) == (set(), {kept, checkpoint})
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
    store.write_checkpoint(KEY, b"state")
    assert (store.read_checkpoint(KEY), store.find(KEY)) == (b"state", None)
    publish(store, "text")
    assert store.read_checkpoint(KEY) is None
