"""A lab for the cluster tests: a laptop, a head, two workers, and a server of S3 and PostgreSQL."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from hosts import Network, wait_for

CHECKOUT = Path(__file__).parents[2]
# From the range that is reserved for documentation.
ADDRESSES = {
    "storage": "192.0.2.2",
    "laptop": "192.0.2.3",
    "head": "192.0.2.10",
    "worker1": "192.0.2.11",
    "worker2": "192.0.2.12",
}
WORKERS = ("worker1", "worker2")
STORE, DATA = "s3://lab/store", "s3://lab/data"
S3_SECRET = "s3-secret-0f7a1c"
BIN = Path(sys.prefix) / "bin"

_S3_LOG = "/tmp/s3.log"
_REQUEST = re.compile(r'^(\S+) .*?"\S*?([A-Z]+) /lab/?(\S*) HTTP\S*" (\d+)', re.MULTILINE)

_UPLOAD_DATA = """
import boto3, pathlib
s3 = boto3.client("s3")
s3.create_bucket(Bucket="lab")
for file in pathlib.Path("data").rglob("*.png"):
    s3.put_object(Bucket="lab", Key=str(file), Body=file.read_bytes())
"""
_DOWNLOAD_STORE = """
import boto3, pathlib, sys
for each in boto3.resource("s3").Bucket("lab").objects.filter(Prefix=sys.argv[1] + "/"):
    file = pathlib.Path(sys.argv[2], each.key)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.write_bytes(each.get()["Body"].read())
    except each.meta.client.exceptions.NoSuchKey:  # a snapshot that a newer one has replaced
        pass
"""
_READ_RUNS = """
import json, sys
import fsray.tracking
from fsray.tracking.tracker import open_client
client = open_client(sys.argv[1])
runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
print(json.dumps([run.to_dictionary() for run in runs]))
"""


@dataclass(frozen=True)
class Request:
    host: str
    method: str
    name: str
    status: int


class Lab:
    def __init__(self, folder, wheels):
        self._folder, self._wheels = folder, wheels
        self._network = Network(folder, ADDRESSES, [wheels])
        self._hosts = {}

    def __getitem__(self, name):
        return self._hosts[name]

    def open(self, data):
        for key in ("user_key", "host_key"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._folder / key]
            subprocess.run(command, check=True)
        storage = self._boot("storage")
        moto = f"{BIN}/python -m moto.server -H {storage.address} -p 9000"
        storage.start(f"MOTO_EC2_LOAD_DEFAULT_AMIS=false {moto}", _S3_LOG)
        laptop = self._boot("laptop")
        laptop.write("~/.ssh/lab", (self._folder / "user_key").read_text(), 0o600)
        self.copy_checkout("laptop")
        shutil.copytree(data, laptop.path("~/fsray/data"))
        wait_for(
            lambda: storage.reaches(storage.address, 9000), "S3", storage.path(_S3_LOG).read_text
        )
        self.python("laptop", _UPLOAD_DATA)

    def close(self):
        self._network.close()

    def boot_node(self, name, address=None, key=None):
        """A machine as its administrator leaves it: sshd, Python and a package mirror."""
        node = self._boot(name, address)
        node.write("~/.ssh/authorized_keys", key or (self._folder / "user_key.pub").read_text())
        node.write("/run/host_key", (self._folder / "host_key").read_text(), 0o600)
        node.write("/etc/uv/uv.toml", f'no-index = true\nfind-links = ["{self._wheels}"]\n')
        node.write("/run/pip.conf", f"[global]\nno-index = true\nfind-links = {self._wheels}\n")
        node.write("~/ray_bootstrap_config.yaml", "provider: {type: local}\n")
        # All hosts share this machine's cores. As on AWS, the head takes no trial.
        cpus = json.dumps({"CPU": int(name != "head")})
        node.add_to_profile(f"export RAY_OVERRIDE_RESOURCES='{cpus}' PIP_CONFIG_FILE=/run/pip.conf")
        node.add_to_profile("export FSRAY_CHECKPOINT_SECONDS=0")  # after every epoch
        node.run("mkdir /run/sshd && /usr/sbin/sshd -f /dev/null -h /run/host_key")
        wait_for(lambda: node.reaches("127.0.0.1", 22), f"sshd on {name}")
        return node

    def copy_checkout(self, name):
        """This working tree, as ~/fsray, and this environment for the host's shells."""
        listing = ["git", "-c", "safe.directory=*", "ls-files", "-co", "--exclude-standard", "-z"]
        for file in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
            if (CHECKOUT / file).is_file():
                copy = self[name].path(f"~/fsray/{file}")
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / file, copy)
        self[name].add_to_profile(f"export PATH={BIN}:$PATH PYTHONPATH=~/fsray; cd ~/fsray")

    def fill_in(self, file, blanks):
        """Edit a cluster's file on the laptop, and commit; then what `make install` does."""
        laptop = self["laptop"]
        text = laptop.path(f"~/fsray/{file}").read_text()
        for blank, value in blanks.items():
            assert blank in text
            text = text.replace(blank, value)
        laptop.write(f"~/fsray/{file}", text)
        laptop.run(
            "git init -q && git add . && git -c user.name=A -c user.email=a@lab commit -qm Start"
            f" && git remote add origin https://me:{S3_SECRET}@storage/fsray"
            " && python clusters/versions.py > clusters/versions.txt"
        )

    def ray(self, *words):
        """One of Ray's commands, typed on the laptop."""
        return self["laptop"].run(shlex.join(["ray", *words]))

    def terminal(self):
        """What the last study shows in the head's tmux."""
        return self["head"].run("TMUX_TMPDIR=~/.fsray tmux capture-pane -pJS -", check=False).stdout

    def study_has_ended(self):
        return not self["head"].is_running("^(bash -c )?python .*ablation_affines.py")

    def python(self, name, code, *arguments):
        """What the code prints on a host, in this environment and with its MLflow's token."""
        file = self[name].path("~/.fsray/mlflow_token")
        token = "MLFLOW_TRACKING_TOKEN=$(cat ~/.fsray/mlflow_token) " if file.exists() else ""
        return self[name].output(token + shlex.join([f"{BIN}/python", "-c", code, *arguments]))

    def mlflow_runs(self, name, uri):
        return json.loads(self.python(name, _READ_RUNS, uri))

    def copy_of_store(self, store=STORE):
        prefix, folder = store.removeprefix("s3://lab/"), self["storage"].output("mktemp -d")
        self.python("storage", _DOWNLOAD_STORE, prefix, folder)
        return self["storage"].path(folder) / prefix

    def manifests(self, store=STORE):
        files = self.copy_of_store(store).glob("manifests/*.json")
        return [json.loads(file.read_text()) for file in files]

    def s3_requests(self):
        names = {host.address: name for name, host in self._hosts.items()}
        log = re.sub(r"\x1b\[[\d;]*m", "", self["storage"].path(_S3_LOG).read_text())
        return [
            Request(names[address], method, name, int(status))
            for address, method, name, status in _REQUEST.findall(log)
        ]

    def _boot(self, name, address=None):
        host = self._hosts[name] = self._network.boot(name, address or ADDRESSES[name])
        host.add_to_profile("export AWS_EC2_METADATA_DISABLED=true")
        host.write(
            "~/.aws/config",
            f"[default]\nregion = us-east-1\nendpoint_url = http://{ADDRESSES['storage']}:9000\n"
            f"aws_access_key_id = lab\naws_secret_access_key = {S3_SECRET}\n",
        )
        return host
