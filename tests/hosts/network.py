"""Hosts as network namespaces around one router, with delay, partitions and NAT. No packet can leave them.

The process that calls `isolate` is the driver's host. It needs `unshare`, `ip`, `nft` and user namespaces.
"""

import fcntl
import os
import queue
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

DRIVER = 0
PUBLISHED = "10.1.0.1"  # the router's address, at which a driver behind NAT is reached
_ISOLATED = "SPARK_GBDT_ISOLATED"
_MTU = 60_000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def isolate():
    """Run this script again in namespaces of its own. When it ends, so do all its processes, mounts and links."""
    if _ISOLATED not in os.environ:
        # The shell stays as the first process, to collect orphans.
        command = ["unshare", "-Urmnpf", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit $?', "sh"]
        environment = {name: value for name, value in os.environ.items() if name != "SPARK_LOCAL_IP"}
        os.execvpe("unshare", [*command, sys.executable, *sys.argv], environment | {_ISOLATED: "1"})


def address(host):
    return f"10.0.{host}.2"


def inside(host):
    """The start of a command that runs on a host, or on the "router"."""
    return [] if host == DRIVER else ["ip", "netns", "exec", f"host-{host}"]


def mount_disk(folder, megabytes):
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder], check=True)
    return folder


def connect_hosts(count, delay=0):
    """Make the hosts 1 to `count`. A packet takes `delay` seconds between a host and the router."""
    assert _ISOLATED in os.environ
    names = mount_disk(Path("/run"), 1) / "hosts"  # Java looks up names, and there is no name server
    lines = [f"{address(host)} host-{host}\n10.0.{host}.1 router-{host}" for host in range(count + 1)]
    names.write_text("\n".join([f"127.0.0.1 localhost {os.uname().nodename}", f"{PUBLISHED} published", *lines, ""]))
    subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)
    for host in ["router", *range(1, count + 1)]:
        _ip(DRIVER, f"netns add host-{host}")
    subprocess.run([*inside("router"), "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)
    _ip("router", "link set lo up", f"address add {PUBLISHED} dev lo")
    for host in range(count + 1):
        near, far = f"near{host}", f"far{host}"
        if delay:
            ends = _open_tunnel(near), _open_tunnel(far)
            _relay(*ends, delay)
            _relay(*reversed(ends), delay)
        else:
            _ip(DRIVER, f"link add name {near} type veth peer name {far}")
        _ip(DRIVER, f"link set {far} netns host-router", *[f"link set {near} netns host-{host}"] * (host != DRIVER))
        _ip("router", f"address add 10.0.{host}.1/24 dev {far}", f"link set {far} mtu {_MTU} up")
        _ip(host, "link set lo up", f"address add {address(host)}/24 dev {near}", f"link set {near} mtu {_MTU} up")
        _ip(host, f"route add default via 10.0.{host}.1")


def publish_driver(ports):
    """Forward these ports of `PUBLISHED` to the driver, which then sees all connections come from the router."""
    forward = f"ip daddr {PUBLISHED} tcp dport {ports} dnat to {address(DRIVER)}"
    rules = f"""table ip nat {{
        chain in {{ type nat hook prerouting priority -100; {forward}; }}
        chain out {{ type nat hook postrouting priority 100; ct status dnat masquerade; }}
    }}
    """
    subprocess.run([*inside("router"), "nft", "-f", "-"], input=rules, text=True, check=True)


@contextmanager
def partitioned(host, others):
    """Drop all packets between a host and the others, and tell neither end."""
    pairs = [pair for other in others if other != host for pair in ((host, other), (other, host))]
    rules = [f"from {address(source)} to {address(target)} blackhole" for source, target in pairs]
    _ip("router", *(f"rule add {rule}" for rule in rules))
    try:
        yield
    finally:
        _ip("router", *(f"rule delete {rule}" for rule in rules))


@contextmanager
def filled(disk):
    """Leave no room on a disk that `mount_disk` has made."""
    assert os.path.ismount(disk)
    ballast = disk / f"ballast-{time.monotonic_ns()}"
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    try:
        yield
    finally:
        ballast.unlink(missing_ok=True)


def _ip(host, *commands):
    subprocess.run([*inside(host), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _open_tunnel(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    return descriptor


def _relay(source, target, delay):
    """Pass on each packet after the delay. Not every kernel has netem."""
    packets = queue.SimpleQueue()

    def receive():
        while True:
            packet = os.read(source, _MTU)
            packets.put((time.monotonic() + delay, packet))

    def send():
        while True:
            due, packet = packets.get()
            time.sleep(max(0, due - time.monotonic()))
            with suppress(OSError):  # the other end is not up yet
                os.write(target, packet)

    for work in receive, send:
        threading.Thread(target=work, daemon=True).start()
