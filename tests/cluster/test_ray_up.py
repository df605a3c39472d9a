"""The life of a lab's cluster, in order: up, a study, a lost node, down, and up on a new head."""

import json
import shlex
import shutil
from collections import Counter

import pytest
from expected import (
    EPOCHS,
    RESULTS,
    STUDY,
    assert_one_run_a_cell,
    episodes_in,
    files_holding,
    of_seeds,
    options,
)
from hosts import HOME, wait_for
from lab import ADDRESSES, DATA, S3_SECRET, STORE, WORKERS

pytestmark = pytest.mark.cluster

FILE = "clusters/lab.yaml"
HEAD = ADDRESSES["head"]
MLFLOW = "http://127.0.0.1:5000"
BLANKS = {
    "YOUR-HEAD-IP": HEAD,
    "YOUR-WORKER-IPS": ", ".join(ADDRESSES[name] for name in WORKERS),
    "YOUR-USER": "root",
    "YOUR-KEY-FILE": "~/.ssh/lab",
    "YOUR-STORE": STORE,
    "YOUR-DATA": DATA,
}
COUNT_NODES = """
import sys, ray._raylet
nodes = ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=60).values()
print(sum(node.state == node.ALIVE for node in nodes))
"""


def ray_up(lab):
    lab.ray("up", FILE, "--yes")
    monitor = lab["head"].path("/tmp/ray")
    wait_for(
        lambda: lab.python("laptop", COUNT_NODES, f"{HEAD}:6379") == "3",
        "the workers to join",
        lambda: "".join(file.read_text()[-5000:] for file in monitor.glob("*_2*/logs/monitor.*")),
    )


def submit(lab, *seeds):
    lab.ray("submit", FILE, "--tmux", STUDY, "--", *options(*seeds))


def wait_for_study(lab, folder):
    """Gives a copy of the head's output folder."""
    wait_for(lab.study_has_ended, "the study to end", lab.terminal)
    summary = lab["head"].path(f"~/fsray-out/{RESULTS}/summary.json")
    assert summary.exists(), lab.terminal()
    assert json.loads(summary.read_text())["cells"]["failed"] == 0, lab.terminal()
    return shutil.copytree(lab["head"].path("~/fsray-out"), folder / "out")


def checkpoints_written(lab, host):
    return Counter(
        each.name
        for each in lab.s3_requests()
        if (each.host, each.method, each.status) == (host, "PUT", 200)
        and each.name.startswith("store/checkpoints/")
    )


@pytest.fixture(scope="module")
def cluster(lab):
    for name in ("head", *WORKERS):
        lab.boot_node(name)
    lab.fill_in(FILE, BLANKS)
    ray_up(lab)
    return lab


@pytest.fixture(scope="module")
def first_study(cluster, tmp_path_factory):
    submit(cluster, 0)
    cluster["laptop"].disconnect()  # the lid is closed
    cluster["laptop"].end_programs()
    try:
        return wait_for_study(cluster, tmp_path_factory.mktemp("first"))
    finally:
        cluster["laptop"].connect()


@pytest.fixture(scope="module")
def lost_node(cluster, first_study, tmp_path_factory):
    """A second seed, during which worker1 vanishes. Gives the results and its last checkpoint."""
    earlier = checkpoints_written(cluster, "worker1")
    submit(cluster, 0, 1)

    def training():
        new = checkpoints_written(cluster, "worker1") - earlier
        return next((name for name, count in new.items() if count >= 10), None)

    checkpoint = wait_for(training, "worker1 to train", cluster.terminal)
    cluster["worker1"].disconnect()  # no connection is closed in good order
    cluster["worker1"].switch_off()
    return wait_for_study(cluster, tmp_path_factory.mktemp("second")), checkpoint


def test_the_nodes_have_the_checkout_at_the_laptops_versions(cluster):
    wanted = cluster["laptop"].path("~/fsray/clusters/versions.txt").read_text().splitlines()
    assert any(line.startswith("torch==") for line in wanted)
    for node in (cluster[name] for name in ("head", *WORKERS)):
        python = "~/.fsray/venv/bin/python"
        found = node.output(f"{python} ~/.fsray/checkout/clusters/versions.py").splitlines()
        assert set(wanted) <= set(found)
        where = node.output(f"{python} -c 'import fsray; print(fsray.__file__)'")
        assert where == f"{HOME}/.fsray/checkout/fsray/__init__.py"
        assert not node.path("~/.fsray/checkout/data").exists()


def test_the_users_own_shells_on_a_node_are_as_before(cluster):
    asked = "bash -ic 'echo $FSRAY_ADDRESS$FSRAY_STORAGE; command -v python3'"
    assert cluster["head"].output(asked) == cluster["head"].output("command -v python3")


def test_the_dashboard_and_mlflow_answer_only_through_ssh(cluster):
    laptop = cluster["laptop"]
    assert laptop.reaches(HEAD, 22)
    assert [port for port in (5000, 8265) if laptop.reaches(HEAD, port)] == []

    forward = f"ray exec {FILE} -p 5000 -p 8265 'sleep infinity'"
    laptop.start(forward, "/tmp/forward.log")
    laptop.wait_for_port(8265, "/tmp/forward.log")
    ask = "import requests, sys; print(requests.get(sys.argv[1]).status_code)"
    log = cluster["head"].path("~/.fsray/mlflow.log").read_text()
    link = next(word for word in log.split() if word.startswith(f"{MLFLOW}/?token="))
    assert [cluster.python("laptop", ask, each) for each in (MLFLOW, link)] == ["401", "200"]
    assert cluster.python("laptop", ask, "http://127.0.0.1:8265/") == "200"
    assert cluster.python("laptop", ask, "http://127.0.0.1:8265/api/jobs/") == "401"


def test_ray_refuses_a_client_without_the_token(cluster):
    count = f"python -c {shlex.quote(COUNT_NODES)} {HEAD}:6379"
    assert cluster["laptop"].output(count) == "3"
    for setting in ("RAY_AUTH_MODE=disabled", "RAY_AUTH_TOKEN=another"):
        refused = cluster["laptop"].run(f"{setting} {count}", check=False)
        assert refused.returncode != 0
        assert "Authentication" in refused.stderr


def test_a_study_outlives_the_laptop_and_gives_one_machines_accuracies(first_study, undisturbed):
    assert episodes_in(first_study) == of_seeds(undisturbed, 0)


def test_trials_ran_on_both_workers_at_the_laptops_commit(cluster, first_study):
    manifests = cluster.manifests()
    trials = [each["provenance"] for each in manifests if each["kind"] != "images"]
    assert {each["host"] for each in trials} == set(WORKERS)
    commit = cluster["laptop"].output("git rev-parse HEAD")
    assert {each["provenance"]["commit"] for each in manifests} == {commit}


def test_a_lost_nodes_training_goes_on_from_its_checkpoint(cluster, lost_node, undisturbed):
    out, checkpoint = lost_node
    assert episodes_in(out) == undisturbed
    before, after = (checkpoints_written(cluster, name)[checkpoint] for name in WORKERS)
    assert 10 <= before < EPOCHS
    assert EPOCHS - 1 <= before + after <= EPOCHS + 1  # one was perhaps on its way
    assert_one_run_a_cell(cluster.mlflow_runs("head", MLFLOW), out)


def test_workers_fetch_the_decoded_images_once_and_never_the_data(cluster, lost_node):
    images = [each["key"] for each in cluster.manifests() if each["kind"] == "images"]
    folders = tuple(f"store/artifacts/{key}/" for key in images)
    reads = [each for each in cluster.s3_requests() if each.method == "GET"]
    for worker in WORKERS:
        fetched = Counter(r.name for r in reads if r.host == worker and r.name.startswith(folders))
        assert set(fetched.values()) == {1}
    assert {each.host for each in reads if each.name.startswith("data/")} == {"head"}


def test_no_credential_is_in_the_store_or_the_heads_logs(cluster, lost_node):
    head, (out, _) = cluster["head"], lost_node
    logs = next(head.path("/tmp/ray").glob("session_2*")) / "logs"
    shown = cluster.terminal() + head.path("~/.fsray/mlflow.log").read_text()
    store = cluster.copy_of_store()
    for secret in (S3_SECRET, head.path("~/.ray/auth_token").read_text().strip()):
        assert files_holding(secret, store, out, logs, head.path("~/.fsray/checkout")) == []
        assert secret not in shown + "".join(head.command_lines())


def test_the_laptop_gets_the_tables_from_the_store(cluster, lost_node, undisturbed):
    laptop = cluster["laptop"]
    (status,) = json.loads(laptop.output(f"fsray status --storage {STORE} --json"))
    assert (status["state"], status["host"]) == ("finished", "head")
    laptop.run(f"fsray rebuild --storage {STORE}")
    assert episodes_in(laptop.path("~/fsray/fsray-out")) == undisturbed


def test_mlflows_runs_outlast_ray_down_and_the_head(cluster, lost_node):
    client = f"import fsray.tracking, mlflow; client = mlflow.MlflowClient('{MLFLOW}'); "
    cells = [run for run in cluster.mlflow_runs("head", MLFLOW) if "norm" in run["data"]["params"]]
    noted = cells[0]["info"]["run_id"]
    cluster.python("head", client + f"client.set_tag('{noted}', 'note', 'at the last moment')")
    runs = cluster.mlflow_runs("head", MLFLOW)

    cluster.ray("down", FILE, "--yes")
    wait_for(
        lambda: not cluster["head"].is_running("gcs_server|raylet|fsray serve|mlflow"),
        "Ray and MLflow to stop",
        cluster["head"].command_lines,
    )
    cluster["head"].switch_off()
    for name in ("head", "worker1"):
        cluster.boot_node(name)
    ray_up(cluster)

    assert cluster.mlflow_runs("head", MLFLOW) == runs
    assert_one_run_a_cell(runs, lost_node[0])
    read = f"mlflow.set_tracking_uri('{MLFLOW}'); "
    read += f"print(mlflow.artifacts.load_dict('runs:/{noted}/settings.json')['norm'])"
    assert cluster.python("head", client + read) == cells[0]["data"]["params"]["norm"]


def test_ray_up_on_a_running_cluster_sends_changed_code_to_every_node(cluster):
    change = "# an edit that is not committed"
    cluster["laptop"].run(f"echo '{change}' >> fsray/engine/stage.py")
    ray_up(cluster)
    for name in ("head", *WORKERS):
        assert change in cluster[name].path("~/.fsray/checkout/fsray/engine/stage.py").read_text()
    asked = "from fsray.engine.execute import commit; print(commit())"
    commit = cluster["head"].output(f"~/.fsray/venv/bin/python -c '{asked}'")
    assert commit == cluster["laptop"].output("git rev-parse HEAD") + "-dirty"
    assert cluster["head"].reaches("127.0.0.1", 5000)


OWN_STEPS = """
import torch
from fsray import Study, register
from fsray.presets import DEMO

@register.training
def plain(model, images, labels):
    return torch.nn.functional.cross_entropy(model(images), labels)

@register.adaptation
def twice(encoder, batches, batch_size: int = 256):
    print("adapting")
    for views in [*batches.views(2), *batches.views(2)]:
        for images in views:
            encoder.train()(images)

Study("ablation_affines", presets={"demo": DEMO}).main()
"""


def test_a_users_steps_run_on_nodes_that_lack_their_file(cluster, undisturbed, tmp_path):
    """They are `supervised` and `adabn` written anew, so they must give those accuracies."""
    cluster["laptop"].write("/tmp/own_ablation_affines.py", OWN_STEPS)
    own = [*options(0), "--set", "method=plain,plain+twice", "--set", "twice.batch_size=64"]
    cluster.ray("submit", FILE, "--tmux", "/tmp/own_ablation_affines.py", "--", *own)
    names = {"plain": "baseline", "plain+twice": "adabn"}
    episodes = episodes_in(wait_for_study(cluster, tmp_path))
    renamed = {(norm, names[method], *rest): e for (norm, method, *rest), e in episodes.items()}
    assert renamed == of_seeds(undisturbed, 0)
    trainings = [each for each in cluster.manifests() if "own_training" in each["code"]]
    assert {each["provenance"]["host"] for each in trainings} == set(WORKERS)
    logs = cluster.copy_of_store().glob("logs/*.txt")
    assert [set(log.read_text().split()) for log in logs] == [{"adapting"}] * 2


OWN_SCRIPT = """
import json, sys
from own_helper import OFFSET
print(json.dumps({"score": OFFSET + int(sys.argv[1])}))
"""
OWN_STUDY = """
from fsray import Study
command = "python own_train.py {seed}"
Study("ablation_affines", command=command, metric="score", axes={"seed": range(3)}).main()
"""


def test_a_script_runs_on_nodes_that_lack_it_and_its_module(cluster, tmp_path):
    for name, text in {"own_train.py": OWN_SCRIPT, "own_helper.py": "OFFSET = 10"}.items():
        cluster["head"].write(f"~/{name}", text)
    cluster["laptop"].write("/tmp/script_ablation_affines.py", OWN_STUDY)
    cluster.ray("submit", FILE, "--tmux", "/tmp/script_ablation_affines.py")
    wait_for(
        lambda: any(e["kind"] == "run" for e in cluster.manifests()), "a run", cluster.terminal
    )
    wait_for_study(cluster, tmp_path)
    runs = [each for each in cluster.manifests() if each["kind"] == "run"]
    assert sorted(each["facts"]["metrics"]["score"] for each in runs) == [10, 11, 12]
    assert {each["provenance"]["host"] for each in runs} & set(WORKERS)
    assert all("own_helper.py" in each["facts"]["reads"] for each in runs)
