"""The batch script under a real Slurm, on nodes where another Ray is running."""

import shlex

import pytest
from expected import STUDY, episodes_in, of_seeds, options
from hosts import wait_for
from lab import ADDRESSES, BIN, WORKERS

pytestmark = pytest.mark.cluster

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/tmp/slurm-state
SlurmdSpoolDir=/tmp/slurm-spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=worker[1-2] CPUs=16 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES State=UP
"""
OTHER_RAY = f"{ADDRESSES['worker1']}:6379"
ASK_OTHER_RAY = """
import sys, ray._raylet
client = ray._raylet.GcsClient(address=sys.argv[1])
print(len(client.get_all_node_info()), "node,", len(client.get_all_job_info()), "jobs")
"""


@pytest.fixture(scope="module")
def slurm(lab):
    for name in ("head", *WORKERS):
        lab.boot_node(name)
    for name in ("laptop", "head", *WORKERS):
        lab[name].write("/etc/slurm/slurm.conf", SLURM_CONF)
        lab[name].write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n")  # v2 needs systemd
        lab[name].write("/run/munge/key", "the same on every machine of the lab", 0o600)
        lab[name].run("munged --force --key-file /run/munge/key")
    lab["head"].start("slurmctld -D", "/tmp/slurm.log")
    for name in WORKERS:
        lab.copy_checkout(name)
        lab[name].start("slurmd -D", "/tmp/slurm.log")

    # The submitting shell knows the other Ray and its token, so nothing else keeps a job out of it.
    for name in ("laptop", "worker1"):
        lab[name].add_to_profile("export RAY_AUTH_TOKEN=of-the-other-ray")
    lab["laptop"].add_to_profile(f"export RAY_ADDRESS={OTHER_RAY} FSRAY_ADDRESS={OTHER_RAY}")
    lab["worker1"].run(
        f"RAY_USAGE_STATS_REPORT_URL= {BIN}/ray start --head --disable-usage-stats"
        f" --include-dashboard=false --node-ip-address={ADDRESSES['worker1']} >/tmp/ray.log 2>&1"
    )
    wait_for(
        lambda: lab["laptop"].run("sinfo -h -o '%D %T'", check=False).stdout == "2 idle\n",
        "Slurm's nodes",
        lambda: [lab[name].path("/tmp/slurm.log").read_text() for name in ("head", *WORKERS)],
    )
    return lab


def sbatch(lab, nodes, *study_options):
    """Runs on worker1 and onwards, with one CPU of each."""
    asked = ["--cpus-per-task=1", "--gres=none", "--mem=8G", f"--nodes={nodes}"]
    asked += [f"--nodelist={','.join(WORKERS[:nodes])}", "--output=/tmp/job%j.log", "--parsable"]
    words = ["sbatch", *asked, "clusters/slurm.sbatch", STUDY, "--data", "s3://lab/data"]
    job = lab["laptop"].output(shlex.join([*words, *study_options]))
    return job, lab["worker1"].path(f"/tmp/job{job}.log")


def wait_for_end(lab, job, log):
    def state():
        return lab["laptop"].output(f"squeue --noheader --states=all --jobs={job} --format=%T")

    ends = ("COMPLETED", "FAILED", "CANCELLED")
    wait_for(lambda: state() in ends, "the job to end", log.read_text)
    return state()


def assert_only_the_other_ray_is_left(lab):
    for name in WORKERS:
        wait_for(
            lambda name=name: not lab[name].is_running("/tmp/fsray-|slurm_ray|ablation_affines"),
            f"the job's processes on {name} to end",
            lab[name].command_lines,
        )
        assert list(lab[name].path("/tmp").glob("fsray-*")) == []
    assert lab.python("worker1", ASK_OTHER_RAY, OTHER_RAY) == "1 node, 0 jobs"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_job_stays_inside_its_allocation(slurm, undisturbed, nodes):
    store, out = f"s3://lab/store{nodes}", f"/tmp/out{nodes}"
    job, log = sbatch(slurm, nodes, *options(0), "--storage", store, "--out", out)
    assert wait_for_end(slurm, job, log) == "COMPLETED", log.read_text()

    assert episodes_in(slurm["worker1"].path(out)) == of_seeds(undisturbed, 0)
    trials = [each["provenance"] for each in slurm.manifests(store) if each["kind"] != "images"]
    assert {each["host"] for each in trials} == set(WORKERS[:nodes])
    assert {(each["threads"], each["sharing"]) for each in trials} == {(1, 1)}
    assert_only_the_other_ray_is_left(slurm)


def test_a_cancelled_job_writes_its_tables_and_leaves_nothing_behind(slurm):
    endless = [*options(0), "--set", "train.epochs=1000000", "--storage", "s3://lab/endless"]
    job, log = sbatch(slurm, 2, *endless, "--out", "/tmp/endless")
    wait_for(
        lambda: any(
            each.host == "worker2" and each.name.startswith("endless/artifacts/")
            for each in slurm.s3_requests()
        ),
        "a trial on the second node",
        log.read_text,
    )
    # Slurm signals a job's steps in no fixed order. The hard one is Ray's before the study's.
    slurm["laptop"].run(f"scancel --signal=TERM {job}.0 && sleep 3 && scancel {job}")
    assert wait_for_end(slurm, job, log) == "CANCELLED"
    assert "Interrupted. The same command runs what is missing." in log.read_text()
    assert slurm["worker1"].path("/tmp/endless/ablation_affines/demo/table.md").exists()
    assert_only_the_other_ray_is_left(slurm)
