"""Starts the servers of the integration tests on the loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.fs

JARS = Path(os.environ["SPARK_GBDT_TEST_JARS"])
ACCESS_KEY, SECRET_KEY = "hidden-id", "hidden-key"  # tests check that the word "hidden" is in no message


@contextmanager
def running(command, log, is_ready, stop=subprocess.Popen.kill, **options):
    with open(log, "w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent, **options)
    try:
        deadline = time.monotonic() + 300
        while not is_ready():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(0.2)
        yield server
    finally:
        stop(server)
        server.wait(60)


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@dataclass(frozen=True)
class S3Server:
    endpoint: str

    @property
    def hadoop_settings(self):
        return {
            "fs.s3a.endpoint": self.endpoint,
            "fs.s3a.endpoint.region": "us-east-1",
            "fs.s3a.path.style.access": "true",
            "fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "fs.s3a.access.key": ACCESS_KEY,
            "fs.s3a.secret.key": SECRET_KEY,
        }

    @property
    def files(self):
        """PyArrow's view of the store, where a path starts with the bucket."""
        return pyarrow.fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )

    def list_files(self, uri):
        """Return the paths of the objects below a folder, relative to it."""
        folder = uri.partition("://")[2]
        found = self.files.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True, recursive=True))
        return sorted(file.path.removeprefix(f"{folder}/") for file in found if file.is_file)


@contextmanager
def seaweedfs(folder):
    """An S3 server with the buckets `lake` and `other`."""
    user = {"name": "tests", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # or it waits for an election
        "master.volumeSizeLimitMB": 64,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    server = S3Server(f"http://127.0.0.1:{ports['s3.port']}")

    def takes_uploads():
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            for bucket in ("lake", "other"):
                server.files.create_dir(bucket)
                with server.files.open_output_stream(f"{bucket}/ready") as file:
                    file.write(b"ready")
        except OSError:
            return False
        return True

    command = ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]
    with running(command, folder / "log", takes_uploads):
        yield server
