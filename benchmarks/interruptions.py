"""A read-only folder, a full disk and Ctrl-C: what each command says, what it leaves running, and that it resumes.

    unshare --mount --map-root-user python -m benchmarks.interruptions [run] [predict]

The disk is a tmpfs in that mount namespace, and the detector is the tests' tiny one.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import psutil
from PIL import Image

PATIENCE_SECONDS = 120
BAR = re.compile(r".*%\|.*\]\s*")


def resize_disk(options):
    subprocess.run(["mount", "-o", f"remount,{options}", "disk"], check=True)


def attempt(title, arguments, interrupt_at=None):
    """`interrupt_at` is a pattern of files. Once there is one, Ctrl-C goes to the whole group, as from a terminal."""
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "bfdet_ray", *arguments]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, process_group=0)
        while interrupt_at and process.poll() is None and not any(Path("disk").glob(interrupt_at)):
            time.sleep(0.02)
        if interrupt_at and process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            title += " DID NOT END"
            process.terminate()
            process.wait()
        errors.seek(0)
        said = [line for line in re.split(r"[\r\n]", errors.read()) if line.strip() and not BAR.fullmatch(line)]
    print(f"{title}: status {process.returncode}, {len(left_behind())} processes left, said {said}", flush=True)


def left_behind():
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd() == str(Path.cwd()):
                found.append(process)
    return found


def run(tiny):
    settings = ["run", "data.images=few", "output=disk/run", f"detector.weights={tiny}", "label.vocabulary=cat,cup"]
    settings += ["label.rivals=false", "train.steps=60", "train.checkpoint_every=10"]
    resize_disk("ro")
    attempt("run, read-only", settings)
    resize_disk("rw,size=40k")
    attempt("run, full while labelling", settings)
    resize_disk("size=3m")
    attempt("run, Ctrl-C while training", settings, "run/checkpoints/*/*/state.pt")
    attempt("run, full while saving the model", settings)
    resize_disk("size=100m")
    attempt("run, resumed", settings)


def predict(tiny):
    from bfdet_ray.runtime.model_folder import publish_model

    card = {"kind": "owl", "precision": "float32", "track": "pretrained", "mode": "guided"}
    publish_model(tiny, str(Path("model").absolute()), card | {"known": [], "learned": ["cat", "cup"]})
    Path("many").mkdir()
    for number in range(320):
        os.link("few/coffee.png", f"many/{number}.png")
    arguments = ["predict", "model", "many", "--output", "disk/found.json"]
    resize_disk("ro")
    attempt("predict, read-only", arguments)
    resize_disk("rw,size=100m")
    attempt("predict, Ctrl-C", arguments, "*/stages/found-*/part-000001.json")
    resize_disk(f"size={shutil.disk_usage('disk').used + 2**13}")
    attempt("predict, full", arguments)
    print(f"{len(list(Path('disk').glob('*/stages/found-*/part-*.json')))} of 10 shards are kept")
    resize_disk("size=100m")
    attempt("predict, resumed", arguments)
    print(f"the disk holds {sorted(each.name for each in Path('disk').iterdir())}")


def main():
    from tests.tiny import tiny_owl

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for folder in ("disk", "few"):
            Path(folder).mkdir()
        for name in ("astronaut.png", "chelsea.png", "coffee.png"):
            Image.open(files("skimage") / "data" / name).resize((120, 90)).save(f"few/{name}")
        tiny = tiny_owl(f"{scratch}/tiny")
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "disk"], check=True)
        try:
            for name in sys.argv[1:] or ("run", "predict"):
                {"run": run, "predict": predict}[name](tiny)
        finally:
            subprocess.run(["umount", "disk"], check=True)


if __name__ == "__main__":
    main()
