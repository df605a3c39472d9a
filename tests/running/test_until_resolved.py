"""A run that adds seeds for its open claims, and tunes every arm, through kills and restarts."""

import json
import runpy
import subprocess
import sys
import time
from collections import Counter

import pandas as pd
import pytest
from helpers import TINY, fsray_command, small_encoder
from safetensors.torch import save_file

from fsray import Claim, InputError, Study
from fsray.engine.runner import Runner
from fsray.results.folder import rewrite_results
from fsray.store.store import Store
from fsray.tracking.addresses import default_uri
from fsray.tracking.tracker import MlflowClient

STUDY = f"""
import torch
from fsray import Claim, Study, register

@register.head
def guess(support, labels, query):
    return torch.rand(len(query), 3)

@register.head
def another(support, labels, query):
    return -torch.rand(len(query), 3)

study = Study(
    "open",
    presets={{"demo": {TINY | {"train.epochs": 1, "episodes": 40, "seed": [0, 1]}}}},
    axes={{"method": ["guess", "another", "logistic", "centroid"]}},
    baseline={{"method": "guess"}},
    claims=[
        Claim("clear", {{"method": "centroid"}}, {{"method": "guess"}}),
        Claim("never", {{"method": "another"}}, {{"method": "guess"}}),
    ],
)
if __name__ == "__main__":
    study.main()
"""


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "open.py").write_text(STUDY)
    return file


def cell_runs(out):
    client = MlflowClient(default_uri(out))
    runs = client.search_runs([client.get_experiment_by_name("open/demo").experiment_id])
    assert {run.info.status for run in runs} == {"FINISHED"}
    return Counter(run.info.run_name for run in runs if run.data.tags["fsray.kind"] == "cell")


@pytest.mark.slow
def test_seeds_go_to_open_claims_and_a_kill_or_a_higher_limit_changes_no_verdict(
    file, data, tmp_path
):
    study, places = runpy.run_path(str(file))["study"], {"data": data, "out": tmp_path / "whole"}
    plan = study.plan(**places, until_resolved=10)
    assert (plan["cells"], plan["at_most"]["cells"]) == (4 * 2 + 3, 4 * 2 + 3 * 8)
    assert not (places["out"] / "store").exists()

    early = study.run(**places, in_process=True, progress=False, until_resolved=8)
    whole = study.run(**places, in_process=True, progress=False, until_resolved=10)
    assert whole.summary["stages"]["evaluate"]["computed"] == 2 * 2
    assert whole.claims["verdict"].tolist() == ["supported", "unresolved"]
    assert whole.claims.loc[0].equals(early.claims.loc[0])
    clear = whole.claims.at[0, "seeds"]
    assert 7 <= clear <= 8
    seeds = {"guess": 10, "another": 10, "logistic": 2, "centroid": clear}
    assert whole.cells.groupby("method")["seed"].size().to_dict() == seeds
    assert rewrite_results(whole.folder).claims.equals(whole.claims)
    assert study.plan(**places, until_resolved=10)["at_most"]["cells"] == len(whole.cells)

    out = tmp_path / "killed"
    command = [
        sys.executable,
        file,
        "--data",
        data,
        "--out",
        out,
        "--until-resolved",
        "10",
        "--json",
    ]
    with subprocess.Popen([*command, "--in-process"], stderr=subprocess.DEVNULL) as process:
        while len(list(out.glob("store/manifests/*.json"))) < 22 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -9
    done = subprocess.run([*command, "--workers", "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stages"]["pretrain"]["reused"] > 0
    for name, columns in (("claims", slice(None)), ("cells", ["method", "seed", "accuracy"])):
        ours, theirs = (pd.read_csv(e / "open/demo" / f"{name}.csv") for e in (out, places["out"]))
        pd.testing.assert_frame_equal(ours[columns], theirs[columns])
    runs = cell_runs(out)
    assert set(runs.values()) == {1}
    assert runs.keys() >= cell_runs(places["out"]).keys()


def test_an_overhead_gets_its_baselines_seeds_and_cleared_stages_stay_cleared(data, tmp_path):
    arms = {"method": "logistic"}, {"method": "centroid"}
    study = Study(
        "costs",
        presets={"demo": TINY | {"train.epochs": 1, "seed": [0, 1]}},
        axes={"method": ["baseline", "logistic", "centroid", "cosine"]},
        baseline={"method": "baseline"},
        claims=[
            Claim("", *arms, metric="adaptation_flops_overhead"),
            Claim("", *arms, metric="train_flops", negligible=1000),
            Claim("", *arms, metric="train_flops"),
        ],
    )
    places = {"data": data, "out": tmp_path, "until_resolved": 9}
    results = study.run(**places, in_process=True, progress=False)
    assert results.claims["verdict"].tolist() == ["supported", "negligible", "unresolved"]
    assert results.claims["seeds"].tolist()[1:] == [3, 3]

    cleared = fsray_command("gc", "--out", tmp_path, "--kind", "features,pretrain", "--delete")
    assert cleared.exit_code == 0
    assert all(each["cached"] == each["total"] for each in study.plan(**places)["stages"].values())
    again = study.run(**places, in_process=True, progress=False)
    assert not any(each["computed"] for each in again.summary["stages"].values())
    assert again.claims.equals(results.claims)


def test_a_claim_about_fixed_weights_gets_no_later_seeds_even_with_idle_workers(
    data, tmp_path, monkeypatch
):
    state = small_encoder().network.state_dict()
    save_file({name: each.contiguous() for name, each in state.items()}, tmp_path / "a.safetensors")
    settings = TINY | {"backbone": f"resnet10@{tmp_path}/a.safetensors", "seed": [0, 1]}
    places = {"data": data, "out": tmp_path / "out", "until_resolved": 9}

    def study(*metrics):
        arms = {"method": "cosine"}, {"method": "centroid"}
        claims = [Claim("", *arms, metric=metric) for metric in metrics]
        axes = {"method": ["centroid", "cosine", "baseline"]}
        return Study("fixed", presets={"demo": settings}, axes=axes, claims=claims)

    def most(*metrics, **more):
        return study(*metrics).plan(**places, **more)["at_most"]["cells"]

    assert most("accuracy") == 2 * 3 + 2
    assert most("accuracy", set={"weights": "tuned"}) == 2 * 9 + 2
    assert most("accuracy", "adaptation_flops") == 2 * 9 + 2

    monkeypatch.setattr(Runner, "workers", lambda _: 64)
    assert len(study("accuracy").run(**places, in_process=True, progress=False).cells) == 2 * 3 + 2
    stored = Store(tmp_path / "out" / "store").find_all().values()
    assert sum(each.manifest.kind == "evaluate" for each in stored) == 2 * 3 + 2


def test_the_estimate_gives_the_least_and_the_most(file, data, tmp_path):
    study = runpy.run_path(str(file))["study"]
    plan = study.plan(data=data, out=tmp_path, until_resolved=30, estimate=True, workers=1)
    least, most = (each["estimate"]["stages"]["pretrain"] for each in (plan, plan["at_most"]))
    assert most["seconds"] == pytest.approx(10 * least["seconds"])


@pytest.mark.parametrize(
    ("most", "where", "message"),
    [
        (7, {}, "below the study's own 8 seeds"),
        (6, {}, "takes 7 to 200 seeds"),
        (201, {}, "takes 7 to 200 seeds"),
        (9, {"seed": [0, 1]}, "names its seeds"),
        (9, None, "the study has none"),
    ],
)
def test_a_limit_with_no_meaning_is_refused(most, where, message, tmp_path):
    claims = [] if where is None else [Claim("", {"norm": "fn"}, {"norm": "bn"}, where=where)]
    study = Study("open", presets={"demo": {"seed": range(8)}}, claims=claims)
    with pytest.raises(InputError, match=message):
        study.plan(out=tmp_path, until_resolved=most)
