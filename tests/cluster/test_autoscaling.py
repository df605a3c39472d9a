"""cluster.yaml from `ray up` to `ray down`, with moto as EC2 and a test host for each instance.

Ray's AWS provider and autoscaler are the real ones. The machines have no GPU and no role.
"""

import json

import pytest
from expected import STUDY, assert_one_run_a_cell, episodes_in, of_seeds, options
from hosts import wait_for
from lab import BIN

pytestmark = pytest.mark.cluster

BLANKS = {
    "YOUR-BUCKET": "lab",
    "  type: aws\n": "  type: aws\n  use_internal_ips: true\n",  # moto's public ones are real
    "idle_timeout_minutes: 5": "idle_timeout_minutes: 0.3",
}
CREATE_ROLES = """
import boto3
given = {"Bucket": "lab", "SshFrom": "10.0.0.0/8"}
stack = boto3.resource("cloudformation", "us-west-2").create_stack(
    StackName="fsray",
    TemplateBody=open("clusters/aws-roles.yaml").read(),
    Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in given.items()],
    Capabilities=["CAPABILITY_NAMED_IAM"],
)
print(stack.outputs[0]["OutputValue"])
"""
LIST_INSTANCES = """
import boto3, json, time
ec2 = boto3.resource("ec2", "us-west-2")
while True:
    alive = ec2.instances.filter(Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
    print(json.dumps({each.private_ip_address: each.instance_type for each in alive}), flush=True)
    time.sleep(2)
"""


class Cloud:
    """Switches hosts on and off as instances come and go."""

    def __init__(self, lab):
        self._lab, self._names, self.launched = lab, {}, []
        lab["storage"].write("/tmp/instances.py", LIST_INSTANCES)
        lab["storage"].start(f"{BIN}/python /tmp/instances.py", "/tmp/instances.log")

    @property
    def running(self):
        return list(self._names.values())

    def wait_for(self, condition, what, explain):
        wait_for(lambda: self._follow() or condition(), what, explain)

    def _follow(self):
        *_, last, _ = f"{{}}\n{self._lab['storage'].path('/tmp/instances.log').read_text()}".split(
            "\n"
        )
        instances = json.loads(last)
        for address in self._names.keys() - instances.keys():
            self._lab[self._names.pop(address)].switch_off()
        for address in instances.keys() - self._names.keys():
            name = f"worker{len(self.launched)}" if self.launched else "head"
            key = self._lab["laptop"].output("ssh-keygen -y -f ~/.ssh/ray-autoscaler*.pem")
            self._lab.boot_node(name, address, key)
            self._names[address] = name
            self.launched.append(instances[address])


def test_a_worker_starts_for_a_study_and_ends_after_it(lab, undisturbed):
    group = lab.python("laptop", CREATE_ROLES).strip()
    lab.fill_in("cluster.yaml", BLANKS | {"YOUR-SECURITY-GROUP": group})
    cloud, log = Cloud(lab), lab["laptop"].path("/tmp/up.log")
    up = lab["laptop"].start("ray up --yes cluster.yaml", "/tmp/up.log")
    cloud.wait_for(lambda: up.poll() is not None, "ray up", log.read_text)
    assert up.returncode == 0, log.read_text()
    assert cloud.running == ["head"]

    def account():
        logs = lab["head"].path("/tmp/ray").glob("session_2*/logs/monitor.*")
        return lab.terminal() + "".join(file.read_text()[-5000:] for file in logs)

    on_cpus = ["--gpus-per-trial", "0", "--workers", "1"]
    lab.ray("submit", "cluster.yaml", "--tmux", STUDY, "--", *options(0), *on_cpus)
    cloud.wait_for(lab.study_has_ended, "the study to end", account)
    assert cloud.launched == ["m6i.2xlarge", "g5.2xlarge"], account()
    out = lab["head"].path("~/fsray-out")
    assert episodes_in(out) == of_seeds(undisturbed, 0)
    assert_one_run_a_cell(lab.mlflow_runs("head", "http://127.0.0.1:5000"), out)
    trials = [each["provenance"] for each in lab.manifests() if each["kind"] != "images"]
    assert {each["host"] for each in trials} == {"worker1"}

    cloud.wait_for(lambda: cloud.running == ["head"], "the idle worker to end", account)
    lab.ray("down", "--yes", "cluster.yaml")
    cloud.wait_for(lambda: not cloud.running, "the head to end", log.read_text)
    assert list(lab.copy_of_store().glob("mlflow/snapshots/*.db"))
