"""Opens listening ports, and holds the certificate with which the processes of one fit encrypt their connections."""

import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Self

from spark_gbdt.errors import SettingError

# A non-blocking socket raises one of these when it has to wait, depending on whether it uses TLS.
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
RECORD_BYTES = 16_384  # the most that one TLS record holds
ANY_PORT = range(1)


@dataclass(frozen=True)
class Certificate:
    """A self-signed certificate and its private key, as PEM. Both ends present it, and trust no other."""

    public: bytes = field(repr=False)
    private_key: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        """Make a new key pair. Only the driver calls this, so executors need just the standard library for TLS."""
        try:
            from cryptography import x509
            from cryptography.hazmat.primitives import hashes, serialization
            from cryptography.hazmat.primitives.asymmetric import ec
        except ImportError as error:
            raise SettingError(
                f"This fit must encrypt its connections, for which the driver needs the cryptography package: {error}."
            ) from None
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "spark-gbdt")])
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
            # Trust in it ends with the fit. Dates would only make the fit depend on the executors' clocks.
            .not_valid_before(datetime(1970, 1, 2, tzinfo=UTC))
            .not_valid_after(datetime(9999, 1, 1, tzinfo=UTC))
            .sign(key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        private_key = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return cls(certificate.public_bytes(pem), private_key)

    def make_context(self, *, server_side: bool) -> ssl.SSLContext:
        """Return a TLS 1.3 context that requires this certificate of the other end."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        if server_side:
            context.num_tickets = 0  # no session is ever resumed
        context.load_verify_locations(cadata=self.public.decode())
        with _open_pipe(self.public) as certificate_path, _open_pipe(self.private_key) as key_path:
            context.load_cert_chain(certificate_path, key_path)
        return context


@contextmanager
def _open_pipe(content: bytes) -> Iterator[str]:
    """Yield the path of a pipe with `content`, because `ssl` loads keys only by path, and none may reach a disk."""
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reading}"


def listen(host: str, ports: Sequence[int] = ANY_PORT, allows_wildcard: bool = False) -> socket.socket:
    """Listen on the first free port of the first address that is this machine's.

    `host` may be a network, such as 10.0.0.0/8, and with `allows_wildcard` an address that stands for every interface.
    """
    problem = OSError("it stands for every interface, and the other workers need one address")
    host = _find_local_address(host) if "/" in host else host.strip("[]")
    for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
        if allows_wildcard or not ipaddress.ip_address(address[0]).is_unspecified:
            try:
                return _listen_on_free_port(family, address, ports)
            except OSError as error:
                problem = error
    raise problem


def _listen_on_free_port(family: int, address: tuple, ports: Sequence[int]) -> socket.socket:
    for port in ports:
        listener = socket.socket(family)
        try:
            # Without this, the connections of a fit that has just ended keep their port for a minute.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address[0], port, *address[2:]))
            listener.listen(socket.SOMAXCONN)
            return listener
        except OSError as error:
            listener.close()
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError("every port is taken")


def find_source_address(host: str) -> str:
    """Return the address from which this machine reaches a host. Like Java, this prefers IPv4."""
    choices = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)
    family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # sends nothing, and only has the system choose a route
        return str(probe.getsockname()[0])


def _find_local_address(text: str) -> str:
    """Return this machine's address in the network `text`, which is in CIDR notation."""
    network = ipaddress.ip_network(text, strict=False)
    local_address = find_source_address(str(next(iter(network.hosts()))))
    if ipaddress.ip_address(local_address) not in network:
        raise OSError("this machine has no address in that network")
    return local_address
