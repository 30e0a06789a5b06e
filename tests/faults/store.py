"""A real SeaweedFS on loopback, behind a relay that can go down or cut an upload short."""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

WEED = shutil.which("weed", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
BUCKET = "bfdet"
RIGHTS = {"admin": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"], "lister": ["List"], "nobody": []}


class Relay:
    def __init__(self, target):
        self.target, self.listener = target, socket.create_server(("127.0.0.1", 0))
        self.port, self.is_down, self.cuts = self.listener.getsockname()[1], False, 0
        self.cut_key = None  # The next upload whose request holds these bytes breaks in its body.
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.target))
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._pass, args=pair, daemon=True).start()

    def _pass(self, source, sink):
        left = None
        with suppress(OSError):
            while (data := source.recv(2**18)) and not self.is_down:
                if self.cut_key and data.startswith(b"PUT") and self.cut_key in data.partition(b"\r\n")[0]:
                    self.cut_key, left = None, 4096
                sink.sendall(data[:left])
                if left is not None and (left := left - len(data)) <= 0:
                    self.cuts += 1
                    break
        for each in (source, sink):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        source.close()


class Store:
    def __init__(self, port):
        self.port, self.relay = port, Relay(port)
        self.secrets = {user: secrets.token_hex(16) for user in RIGHTS}

    def environment(self, user="admin"):
        return {
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": self.secrets[user],
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.relay.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def client(self):
        """It goes around the relay."""
        keys = {"aws_access_key_id": "admin", "aws_secret_access_key": self.secrets["admin"]}
        config = Config(retries={"total_max_attempts": 1}, region_name="us-east-1")
        return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{self.port}", config=config, **keys)


def _free_ports(count):
    """SeaweedFS also takes each port plus 10,000."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 10_000)),
        ):
            ports.append(port)
    return ports


@contextmanager
def seaweed(folder):
    ports = dict(zip(("master", "volume", "filer", "s3"), _free_ports(4), strict=True))
    store = Store(ports["s3"])
    users = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": store.secrets[user]}], "actions": rights}
        for user, rights in RIGHTS.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -dir=. -s3 -s3.config=users.json -s3.port.iceberg=0"
    options += " -master.telemetry=false -volume.minFreeSpace=200MiB -volume.max=40 -master.volumeSizeLimitMB=1024"
    command = [WEED, "server", *options.split(), *(f"-{name}.port={port}" for name, port in ports.items())]
    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        client = store.client()
        while True:
            assert server.poll() is None, (folder / "weed.log").read_text()[-2000:]
            with suppress(BotoCoreError, ClientError):
                with suppress(client.exceptions.BucketAlreadyOwnedByYou):
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)
                break
            time.sleep(0.2)
        yield store
    finally:
        store.relay.listener.close()
        server.kill()
        server.wait()
