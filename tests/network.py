"""Hosts in network namespaces of their own, joined by a router that can drop their packets."""

import os
import subprocess
from multiprocessing import forkserver
from pathlib import Path

from tests.e2e.harness.zygote_main import NAMESPACE, enter_namespace
from tests.waiting import wait_for

# The prefix of each side's network, and its length.
FAMILIES = {"ipv4": ("10.231.{}.", 24), "ipv6": ("fd31:{}::", 64)}
FORWARDING = ("ipv4/ip_forward", "ipv6/conf/all/forwarding")


class Network:
    """The test's own thread is on the router, so it reaches both sides whatever they reach."""

    def __init__(self, family, hosts=("prefill", "decode")):
        self._holders, self.namespaces, self._networks = [], {}, {}
        # It serves all later tests too, so it must not start in one of these namespaces.
        forkserver.ensure_running()
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        enter_namespace(self._new_namespace())
        self.sides = {
            role: self._attach(role, FAMILIES[family][0].format(number), FAMILIES[family][1])
            for number, role in enumerate(hosts, 1)
        }
        self.forward(True)

    def forward(self, on):
        for setting in FORWARDING:
            Path("/proc/sys/net", setting).write_text(str(int(on)))

    def limit_rate(self, source, target, megabits):
        """Slows what the host `source` sends to `target`, over IPv4. None lifts the limit."""
        address = self.sides[source]["host"]
        commands = [
            f"qdisc add dev {target} root handle 1: htb",
            f"class add dev {target} parent 1: classid 1:1 htb rate {megabits}mbit quantum 60000",
            f"filter add dev {target} parent 1: protocol ip u32 match ip src {address} flowid 1:1",
        ]
        script = f"qdisc del dev {target} root" if megabits is None else "\n".join(commands)
        subprocess.run(["tc", "-batch", "-"], input=script, text=True, check=True)

    def reboot(self, role):
        """The host comes back at its address, without its connections, and nobody was told."""
        subprocess.run(["ip", "link", "del", role], check=True)
        self.sides[role] = self._attach(role, *self._networks[role])

    def close(self):
        enter_namespace(f"/proc/self/fd/{self._home}")
        os.close(self._home)
        for holder in self._holders:
            holder.kill()
            holder.wait()

    def _new_namespace(self):
        script = "ip link set lo up && echo && exec cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holders.append(holder)
        assert holder.stdout.readline(), "cannot make a network namespace"
        return f"/proc/{holder.pid}/ns/net"

    def _attach(self, role, prefix, length):
        namespace = self.namespaces[role] = self._new_namespace()
        self._networks[role] = prefix, length
        suffix = f"/{length} nodad" if ":" in prefix else f"/{length}"
        here = [
            f"link add {role} type veth peer name eth0 netns {self._holders[-1].pid}",
            f"address add {prefix}1{suffix} dev {role}",
            f"link set {role} up",
        ]
        there = [
            f"address add {prefix}2{suffix} dev eth0",
            "link set eth0 up",
            f"route add default via {prefix}1",
        ]
        for enter, commands in (([], here), (["nsenter", f"--net={namespace}"], there)):
            script = "\n".join(commands)
            subprocess.run([*enter, "ip", "-batch", "-"], input=script, text=True, check=True)
        # The kernel takes up to a second to call an interface running, and UCX skips it until then.
        show = ["nsenter", f"--net={namespace}", "ip", "link", "show", "eth0"]
        wait_for(lambda: b"state UP" in subprocess.check_output(show))
        return {"host": f"{prefix}2", "env": {NAMESPACE: namespace}}
