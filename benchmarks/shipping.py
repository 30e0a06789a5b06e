"""Whether each way to detect with a trained model agrees with the Python call, and the export's CPU time.

    python benchmarks/shipping.py MODEL PHOTOS [--count 12] [--ways cli http onnx]

`http` also sends the service what it must refuse, and follows the memory of all its processes meanwhile.
"""

import argparse
import io
import json
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import requests
from PIL import Image

import bfdet_ray

BFDET = [sys.executable, "-m", "bfdet_ray"]


def timed(way, detect, files):
    detect(files[0])
    start = time.process_time()
    found = [detect(file) for file in files]
    print(f"{way}: {(time.process_time() - start) / len(files):.2f} CPU s a photo", flush=True)
    return found


def in_python(model, files, way):
    return timed(way, lambda file: [(each.name, each.score, each.box) for each in model.detect(file)], files)


def compare(way, found, expected):
    """Pairs each expected detection with the nearest one of its name."""
    gaps, missing = [], []
    for ours, theirs in zip(found, expected, strict=True):
        for name, score, box in theirs:
            rivals = [
                (np.abs(np.subtract(each[2], box)).max(), abs(each[1] - score)) for each in ours if each[0] == name
            ]
            if rivals and min(rivals)[0] < 5:
                gaps.append(min(rivals))
            else:
                missing.append(round(score, 3))
    pixels, scores = np.max(gaps, axis=0)
    counts = f"{sum(map(len, found))} detections for {sum(map(len, expected))}; unpaired scores {missing}"
    print(f"{way}: {counts}; the rest within {pixels:.3f} px and {scores:.5f} in score", flush=True)


def by_command(folder, files, scratch):
    subprocess.run([*BFDET, "predict", folder, *files, "--output", scratch / "a.json"], check=True, capture_output=True)
    written = json.loads((scratch / "a.json").read_text())
    names, found = {each["id"]: each["name"] for each in written["categories"]}, [[] for _ in files]
    for each in written["annotations"]:
        x, y, width, height = each["bbox"]
        found[each["image_id"] - 1].append((names[each["category_id"]], each["score"], (x, y, x + width, y + height)))
    return found


def by_http(folder, files, scratch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}/detect"
    with (scratch / "serve.log").open("w") as log:
        server = psutil.Popen(
            [*BFDET, "serve", "detector", folder, f"--port={port}"], stdout=subprocess.PIPE, stderr=log
        )
    try:
        print(server.stdout.readline().decode().strip())
        family = [server, *server.children(recursive=True)]
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(lambda file: requests.post(url, file.read_bytes()).json(), files))
        try_limits(url, family, files[0].read_bytes())
    finally:
        server.send_signal(signal.SIGINT)
        server.wait()
    print(f"http: Ctrl-C gave status {server.returncode}, and left {len(psutil.wait_procs(family, 2)[1])} processes")
    return [[(each["name"], each["score"], each["box"]) for each in answer["detections"]] for answer in answers]


def total(processes, measure):
    amount = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            amount += measure(process)
    return amount


def try_limits(url, family, photo):
    def png(mode, size):
        Image.new(mode, size).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()

    def crowd():
        with ThreadPoolExecutor(80) as threads:
            return list(threads.map(lambda _: requests.post(url, filler), range(80)))

    def watch():
        while not done.wait(0.5):
            peaks.append(total(family, lambda each: each.memory_full_info().pss))

    bomb, largest, filler = png("1", (13_000, 13_000)), png("RGBA", (5_000, 5_000)), photo[:2000] + bytes(2**20 * 20)
    trials = {
        "nothing": lambda: time.sleep(0.6) or [],
        "a pixel bomb": lambda: [requests.post(url, bomb)],
        "a body of 5 GB": lambda: [requests.post(url, (filler for _ in range(250)))],
        "5,000 names": lambda: [requests.post(url, photo, params={"classes": ",".join(map(str, range(5000)))})],
        "80 bodies of 20 MB at once": crowd,
        "the largest PNG allowed": lambda: [requests.post(url, largest)],
    }
    for title, trial in trials.items():
        peaks, done, start = [], threading.Event(), time.monotonic()
        (watcher := threading.Thread(target=watch)).start()
        try:
            statuses = sorted({reply.status_code for reply in trial()})
        finally:
            done.set()
            watcher.join()
        memory = f", at most {max(peaks) / 1e9:.2f} GB" if peaks else ""
        print(f"http: {title}: {statuses} after {time.monotonic() - start:.1f} s{memory}", flush=True)


def by_onnx(folder, files, scratch):
    import onnxruntime
    import torch

    start, file = time.process_time(), bfdet_ray.export(folder, scratch / "a.onnx")
    print(f"onnx: exported in {time.process_time() - start:.0f} CPU s, {Path(file).stat().st_size / 1e6:.0f} MB")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    detect = runpy.run_path(str(Path(__file__).parents[1] / "examples/run_onnx.py"))["detect"]
    return timed("onnx", lambda file: detect(session, Image.open(file)), files)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", help="a run's model/")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--ways", nargs="+", default=["cli", "http", "onnx"])
    options = parser.parse_args()
    folder, files = options.model, sorted(options.photos.glob("*.jpg"))[: options.count]
    with tempfile.TemporaryDirectory() as scratch:
        if ways := [way for way in options.ways if way in ("cli", "http")]:
            model = bfdet_ray.load(folder)
            expected = in_python(model, files, f"python, {len(model.classes)} names")
            del model
            for way in ways:
                compare(way, {"cli": by_command, "http": by_http}[way](folder, files, Path(scratch)), expected)
        if "onnx" in options.ways:
            exact = in_python(bfdet_ray.load(folder, "float32"), files, "python in float32")
            compare("onnx", by_onnx(folder, files, Path(scratch)), exact)


if __name__ == "__main__":
    main()
