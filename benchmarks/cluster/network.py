"""Hosts on one Linux machine: network namespaces, joined by a switch in this process that can delay and drop."""

import collections
import fcntl
import os
import select
import signal
import struct
import subprocess
import threading
import time
from contextlib import suppress

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


class Host:
    """It has one link and no route, so nothing that runs on it can reach any other network."""

    def __init__(self, number, cleanup):
        self.name, self.address, self.is_cut_off = f"rl{os.getpid()}h{number}", f"10.77.0.{number}", False
        self.mac = bytes([2, 0, 0, 0, 0, number])
        ip("netns", "add", self.name)
        cleanup.callback(ip, "netns", "delete", self.name)
        self.link = os.open("/dev/net/tun", os.O_RDWR)
        cleanup.callback(os.close, self.link)
        cleanup.callback(self.kill)
        fcntl.ioctl(self.link, TUNSETIFF, struct.pack("16sH22x", self.name.encode(), IFF_TAP | IFF_NO_PI))
        ip("link", "set", self.name, "netns", self.name)
        ip("-n", self.name, "address", "add", f"{self.address}/24", "dev", self.name)
        ip("-n", self.name, "link", "set", self.name, "address", self.mac.hex(":"), "mtu", "9000", "up")
        ip("-n", self.name, "link", "set", "lo", "up")

    def start(self, command, hidden=(), **options):
        """Runs a command here. To it, the folders in `hidden` are empty."""
        script = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
        return subprocess.Popen(
            ["ip", "netns", "exec", self.name, "sh", "-c", script, "sh", *hidden, "--", *command], **options
        )

    def kill(self):
        while pids := ip("netns", "pids", self.name).split():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.1)


class Switch:
    """Not every kernel has `tc netem`. `delay` is the seconds that each frame takes, so a round trip takes two."""

    def __init__(self, hosts, cleanup):
        self.hosts, self.delay, self._is_on = {host.link: host for host in hosts}, 0.0, True
        thread = threading.Thread(target=self._forward)
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(setattr, self, "_is_on", False)

    def _forward(self):
        under_way = collections.deque()
        while self._is_on:
            patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.2
            for link in select.select(self.hosts, [], [], patience)[0]:
                under_way.append((time.monotonic() + self.delay, self.hosts[link], os.read(link, 2**16)))
            while under_way and under_way[0][0] <= time.monotonic():
                _, sender, frame = under_way.popleft()
                for host in self.hosts.values():
                    is_addressed = frame[:6] == host.mac or (frame[0] & 1 and host is not sender)
                    if is_addressed and not (host.is_cut_off or sender.is_cut_off):
                        os.write(host.link, frame)
