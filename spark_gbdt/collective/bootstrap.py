"""Connects the workers of one fit, and chooses between TCP and NCCL."""

import json
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from spark_gbdt.collective.base import NCCL_ADVICE, Collective, SingleProcess
from spark_gbdt.collective.handshake import Address, connect_peers
from spark_gbdt.collective.mesh import Mesh
from spark_gbdt.collective.sockets import ANY_PORT, Certificate, listen
from spark_gbdt.collective.tcp import TcpCollective
from spark_gbdt.errors import DeviceError, SettingError, WorkerError

Exchange = Callable[[str], list[str]]

logger = logging.getLogger(__name__)


@contextmanager
def connect(
    *,
    rank: int,
    size: int,
    exchange: Exchange,
    secret: bytes,
    host: str,
    timeout: float,
    ports: Sequence[int] = ANY_PORT,
    transport: str = "auto",
    gpu: str | None = None,
    certificate: Certificate | None = None,
    warn: Callable[[str], None] = logger.warning,
) -> Iterator[Collective]:
    """Yield this worker's collective. An exception that leaves the block is reported to the other workers.

    `exchange` takes a string from every worker and returns them all. It is called once, and never for one worker.
    `secret` is random, and shared by the workers of this fit alone. `host` and `ports` say where to listen, and
    `timeout` is the seconds that a peer may be silent. `gpu` identifies the current GPU within the cluster.
    With a `certificate`, which all workers must share, nothing passes between hosts without TLS.
    Rank 0 calls `warn` if NCCL fails its trial, and the workers use TCP instead.
    """
    if transport not in ("auto", "nccl", "tcp"):
        raise SettingError(f"transport must be 'auto', 'nccl' or 'tcp', not {transport!r}.")
    if size == 1:
        yield SingleProcess()
        return
    if not secret:
        raise ValueError("The workers' secret must not be empty.")
    with _listen_or_report(rank, host, ports, exchange) as listener:
        addresses = _exchange_addresses(listener, rank, size, exchange)
        mesh = Mesh(rank, connect_peers(listener, rank, addresses, secret, timeout, certificate), timeout)
    with TcpCollective(mesh) as tcp:
        tries_nccl = _agree_on_nccl(tcp, transport, gpu, must_encrypt=certificate is not None)
        with _open_nccl(tcp, transport == "nccl", warn) if tries_nccl else nullcontext(tcp) as collective:
            yield collective


def _open_nccl(
    tcp: TcpCollective, is_required: bool, warn: Callable[[str], None]
) -> AbstractContextManager[Collective]:
    """Return the collective over NCCL, or `tcp` itself if NCCL does not work between these workers."""
    from spark_gbdt.collective.nccl import NcclCollective
    from spark_gbdt.collective.nccl_start import NcclUnusable, start_communicator

    try:
        return NcclCollective(tcp, start_communicator(tcp, is_required))
    except NcclUnusable as reason:
        if is_required:
            raise DeviceError(f"transport='nccl' cannot be used, because {reason}. {NCCL_ADVICE}") from None
        if not tcp.rank:
            warn(f"The workers reduce over TCP, which is slower than NCCL, because {reason}. {NCCL_ADVICE}")
        return nullcontext(tcp)


def _listen_or_report(rank: int, host: str, ports: Sequence[int], exchange: Exchange) -> socket.socket:
    """Listen on a port. If that fails, tell the other workers why, since they are waiting in `exchange`."""
    try:
        return listen(host, ports)
    except (OSError, ValueError) as error:
        where = f"host {host!r}" + (f", ports {ports[0]} to {ports[-1]}" if ports[0] else "")
        problem = f"Rank {rank} cannot listen on {where}: {error}. Check workerHost and workerPorts."
        exchange(json.dumps({"problem": problem}))
        raise WorkerError(problem) from error


def _exchange_addresses(listener: socket.socket, rank: int, size: int, exchange: Exchange) -> list[Address]:
    """Return the address at which each worker listens, by rank."""
    local_endpoint = json.dumps({"rank": rank, "address": listener.getsockname()[:2]})
    endpoints = [json.loads(endpoint) for endpoint in exchange(local_endpoint)]
    for endpoint in endpoints:
        if "problem" in endpoint:
            raise WorkerError(endpoint["problem"])
    endpoints.sort(key=lambda endpoint: endpoint["rank"])
    ranks = [endpoint["rank"] for endpoint in endpoints]
    if ranks != list(range(size)):
        raise WorkerError(f"Expected {size} workers with ranks from 0, but found ranks {ranks}.")
    return [endpoint["address"] for endpoint in endpoints]


def _agree_on_nccl(tcp: TcpCollective, transport: str, gpu: str | None, must_encrypt: bool) -> bool:
    """Return whether to try NCCL. Only gathered values decide, so that every worker returns or raises the same."""
    local_setup = json.dumps([transport, gpu, _identify_host()]).encode()
    transports, gpus, hosts = zip(*map(json.loads, tcp.all_gather(local_setup)), strict=True)
    if len(set(transports)) > 1:
        raise SettingError(f"The workers were given different values of transport: {list(transports)}.")
    if transport == "tcp":
        return False
    if None in gpus:
        obstacle = f"rank {gpus.index(None)} does not train on a GPU"
        if transport == "nccl":
            raise SettingError(f"transport='nccl' needs a GPU on every worker, but {obstacle}.")
    elif must_encrypt and len(set(hosts)) > 1:
        obstacle = "the traffic between hosts must be encrypted, which NCCL cannot do"
        if transport == "nccl":
            raise SettingError(
                f"transport='nccl' cannot be used: {obstacle}. Set transport to 'auto', or run all workers on one host."
            )
    elif transport == "auto" and len(set(gpus)) < tcp.size:
        obstacle = "some workers share a GPU"
    else:
        problems = tcp.all_gather(_why_no_nccl().encode())
        if not any(problems):
            return True
        obstacle = next(f"on rank {rank} {problem.decode()}" for rank, problem in enumerate(problems) if problem)
        if transport == "nccl":
            raise DeviceError(f"transport='nccl' cannot be used: {obstacle}.")
    logger.info("Reducing over TCP, not NCCL: %s.", obstacle)
    return False


def _identify_host() -> str:
    """Return the values by which NCCL identifies a host. Between workers that differ in them, it uses the network."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text() if boot.exists() else ''} {os.environ.get('NCCL_HOSTID', '')}"


def _why_no_nccl() -> str:
    """Return the reason that this worker cannot use NCCL, or an empty string if it can."""
    try:
        from spark_gbdt.collective.nccl_start import is_available
    except ImportError as error:
        return f"CuPy cannot be imported ({error})"
    return "" if is_available() else "CuPy cannot load NCCL (install nvidia-nccl-cu12 or nvidia-nccl-cu13)"
