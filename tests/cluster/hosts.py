"""Machines made of namespaces, on a network with no way out and with no disk in common.

Each sees this machine's files through an overlay of its own, so what it writes stays with it.
A host lives only as long as the pipe to its first process, and so never outlives the tests.
"""

import ipaddress
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

HOME = "/home/researcher"
PATIENCE = 420  # seconds; generous, since other work may share the cores

_SUBNETS = ("192.0.2.0/24", "172.31.0.0/16")  # the lab's, and that of moto's machines
_BOOT = r"""
set -e
name=$1 disk=$2 root=$2/root home=$3
shift 3
hostname "$name"
ip link set lo up
mount -t tmpfs disk "$disk"
mkdir "$disk"/{changes,work,root}
mount -t overlay root -o "lowerdir=/,upperdir=$disk/changes,workdir=$disk/work" "$root"
for folder in /tmp /var/tmp /run "$home"; do
    mkdir -p "$root$folder"
    mount -t tmpfs -o "mode=$([[ $folder == */tmp ]] && echo 1777 || echo 755)" empty "$root$folder"
done
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sys "$root/sys"
mount -t tmpfs -o mode=755 dev "$root/dev"
cp -a /dev/{null,zero,random,urandom,tty,fd,stdin,stdout,stderr} "$root/dev"
mkdir "$root"/dev/{pts,shm}
mount -t devpts -o newinstance,ptmxmode=666 pts "$root/dev/pts"
ln -s pts/ptmx "$root/dev/ptmx"
mount -t tmpfs shm "$root/dev/shm"
for folder in "$@"; do
    mkdir -p "$root$folder"
    mount --bind -o ro "$folder" "$root$folder"
done
cd "$root"
mkdir .outside
pivot_root . .outside
umount --lazy /.outside
echo up
read -r
"""


def wait_for(condition, what, explain=str):
    """Return the condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}.\n{explain()}"
        time.sleep(0.3)
    return value


class Host:
    def __init__(self, name, address, disk, visible):
        self.name, self.address = name, address
        disk.mkdir(exist_ok=True)
        namespaces = ["--net", "--pid", "--mount", "--uts", "--ipc", "--kill-child"]
        self._keeper = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", _BOOT, "boot", name, disk, HOME, *visible],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._keeper.stdout.readline() == "up\n", f"Could not make the namespaces of {name}."
        keeper = self._keeper.pid
        self.pid = int(Path(f"/proc/{keeper}/task/{keeper}/children").read_text())
        self._started = []

    def path(self, name):
        """A file of the host, as the tests reach it."""
        return Path(f"/proc/{self.pid}/root" + str(name).replace("~", HOME))

    def write(self, name, text, mode=0o644):
        file = self.path(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)  # a link would be followed from outside
        file.write_text(text)
        file.chmod(mode)

    def add_to_profile(self, line):
        with self.path("/etc/profile").open("a") as profile:
            profile.write(f"{line}\n")

    def run(self, command, check=True):
        done = subprocess.run(
            self._entering(command),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if check:
            assert done.returncode == 0, f"On {self.name}: {command}\n{done.stdout}\n{done.stderr}"
        return done

    def output(self, command):
        return self.run(command).stdout.strip()

    def start(self, command, log):
        """Run in the background, until the host is switched off at the latest."""
        with self.path(log).open("w") as file:
            process = subprocess.Popen(
                self._entering(command), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self._started.append(process)
        return process

    def connect(self):
        routes = "".join(f" && ip route add {subnet} dev eth0" for subnet in _SUBNETS)
        self.run(f"ip link set eth0 up{routes}")

    def disconnect(self):
        self.run("ip link set eth0 down")

    def reaches(self, address, port):
        return self.run(f"exec 3<>/dev/tcp/{address}/{port}", check=False).returncode == 0

    def wait_for_port(self, port, log):
        wait_for(
            lambda: self.reaches("127.0.0.1", port),
            f"port {port} of {self.name}",
            self.path(log).read_text,
        )

    def command_lines(self):
        return self.output("ps -e -ww -o args=").splitlines()

    def is_running(self, pattern):
        return any(re.search(pattern, line) for line in self.command_lines())

    def end_programs(self):
        """All but the host's first process. Its PID namespace keeps this from any other host."""
        self.run("kill -9 -1 || true")

    def switch_off(self):
        """As a power cut: every process is killed, and the disk is gone."""
        self._keeper.communicate()
        for process in self._started:
            process.wait()

    @property
    def is_on(self):
        return self._keeper.poll() is None

    def _entering(self, command):
        inside = ["--net", "--pid", "--mount", "--uts", "--ipc"]
        clean = ["env", "-i", f"HOME={HOME}", "USER=root", "TERM=xterm"]
        shell = ["bash", "--login", "-c", command]
        return ["nsenter", f"--target={self.pid}", *inside, *clean, *shell]


class Network:
    """Hosts on one bridge, which is in a namespace of its own."""

    def __init__(self, folder, addresses, visible=()):
        self._folder, self._addresses = folder, addresses
        python = {sys.prefix, sys.base_prefix, *(p for p in sys.path if p.endswith("-packages"))}
        self._visible = sorted(
            path for path in {*python, *map(str, visible)} if Path(path).is_dir()
        )
        self._hosts = [Host("switch", None, folder / "switch", [])]
        self._hosts[0].run("PATH=$PATH:/sbin; ip link add lan type bridge && ip link set lan up")

    def boot(self, name, address):
        """A new machine with an empty disk, even if one had this name before."""
        switch, number = self._hosts[0], len(self._hosts)
        host = Host(name, address, self._folder / name, self._visible)
        self._hosts.append(host)
        self._identify(host)
        # A machine that replaces another keeps its hardware address, which neighbours remember.
        hardware = "02:00:" + ipaddress.ip_address(address).packed.hex(":")
        cable = f"link add port{number} netns {switch.pid} type veth"
        cable += f" peer name eth0 address {hardware} netns {host.pid}"
        subprocess.run(["ip", *shlex.split(cable)], check=True)
        switch.run(f"ip link set port{number} master lan up")
        host.run(f"ip address add {address} dev eth0")
        host.connect()
        assert host.output("ip route show default") == ""
        return host

    def close(self):
        for host in reversed(self._hosts):
            if host.is_on:
                host.switch_off()

    def _identify(self, host):
        addresses = self._addresses | {host.name: host.address}
        names = "".join(f"{address} {name}\n" for name, address in addresses.items())
        host.write("/etc/hosts", "127.0.0.1 localhost\n" + names)
        host.write("/etc/resolv.conf", "")
        users = Path("/etc/passwd").read_text().splitlines(keepends=True)
        others = "".join(line for line in users if not line.startswith(("root:", "ubuntu:")))
        ours = "".join(f"{user}:*:0:0::{HOME}:/bin/bash\n" for user in ("root", "ubuntu"))
        host.write("/etc/passwd", ours + others)
        path = f"{sys.base_prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        host.write("/etc/profile", f"export PATH={path} LANG=C.UTF-8; cd\n")
