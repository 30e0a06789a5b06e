"""`bfdet run` on several nodes with everything on S3, and the faults that are done to it while it runs."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import safetensors.torch

from bfdet_ray.runtime.cluster import KEEP_MEMORY, PRIVATE, SHORT_WAITS, _home_that_stops_cloud_probes
from tests.faults.store import BUCKET

PATIENCE = 900


@contextmanager
def rig(store, folder):
    with _home_that_stops_cloud_probes() as home:
        keys = {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        environment = os.environ | PRIVATE | KEEP_MEMORY | SHORT_WAITS | store.environment() | keys
        # The nodes have the keys, but only the driver knows where the store is.
        on_nodes = environment | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        with (folder / "nodes.log").open("w") as log:
            command = [sys.executable, Path(__file__).with_name("nodes.py")]
            nodes = psutil.Popen(
                command, env=on_nodes, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        made = Rig(store, nodes, environment, folder)
        try:
            made.address = next(line.split()[1] for line in nodes.stdout if line.startswith("address"))
            yield made
        finally:
            for process in [*made.descendants(), nodes, *filter(None, [made.driver])]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


class Rig:
    def __init__(self, store, nodes, environment, folder):
        self.store, self.client, self.nodes, self.environment = store, store.client(), nodes, environment
        self.log, self.driver, self._seen = folder / "driver.log", None, set()

    def descendants(self):
        """With those that were seen earlier, since a removed node orphans its workers."""
        self._seen |= set(self.nodes.children(recursive=True))
        return [each for each in self._seen if each.is_running()]

    def upload(self, folder, prefix):
        for file in Path(folder).iterdir():
            self.client.upload_file(str(file), BUCKET, f"{prefix}/{file.name}")
        return f"s3://{BUCKET}/{prefix}"

    def bfdet(self, *arguments, **options):
        return psutil.Popen([sys.executable, "-m", "bfdet_ray", *arguments], env=self.environment, text=True, **options)

    def start(self, name, settings):
        self.name, self.settings = name, settings
        with self.log.open("a") as log:
            places = f"output=s3://{BUCKET}/{name}", f"cluster.address={self.address}"
            self.driver = self.bfdet("run", *settings, *places, stdout=log, stderr=log)

    def finish(self):
        assert self.driver.wait(PATIENCE) == 0, self.log.read_text()[-3000:]

    def keys(self, pattern=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{self.name}/")
        return [each["Key"] for page in pages for each in page.get("Contents", []) if re.search(pattern, each["Key"])]

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def stored(self, pattern):
        return self.read(self.keys(pattern)[-1])

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            assert self.driver.poll() is None and time.monotonic() < deadline, self.log.read_text()[-3000:]
            time.sleep(0.1)
        return found

    def until_stored(self, pattern):
        return self.until(lambda: self.keys(pattern))

    def step(self):
        with suppress(IndexError, self.client.exceptions.NoSuchKey):
            return json.loads(self.stored(r"progress\.json$"))["step"]
        return 0

    def titled(self, pattern):
        """This cluster's own processes, by the title that Ray gives them."""
        found = []
        for process in self.descendants():
            with suppress(psutil.Error):
                found += [process] * bool(re.match(pattern, " ".join(process.cmdline())))
        return found

    def kill(self, pattern):
        self.until(lambda: self.titled(pattern))[0].kill()

    def kill_driver(self):
        self.driver.kill()
        self.driver.wait()

    def run_again(self):
        self.kill_driver()
        self.start(self.name, self.settings)

    def remove_node(self):
        self.descendants()
        print(file=self.nodes.stdin, flush=True)

    def result(self):
        """The labels, the weights, and what training says of itself."""
        weights = safetensors.torch.load(self.stored(r"/model/model\.safetensors$"))
        weights |= safetensors.torch.load(self.stored(r"/model/name_offsets\.safetensors$"))
        summary = json.loads(self.read(f"{self.name}/model/_DONE.json"))["summary"]
        return json.loads(self.stored(r"labels/coco\.json$")), weights, summary
