"""A real full disk and a real read-only one. benchmarks/interruptions.py has those that strike inside a cluster."""

import shutil
import subprocess
import sys

import pytest

ISOLATE = ["unshare", "--mount", "--map-root-user", "sh", "-ec"]
FULL, READ_ONLY = "mount -t tmpfs -o size=4k tmpfs disk; echo > disk/filler", "mount -t tmpfs -o ro tmpfs disk"


@pytest.mark.parametrize(
    ("mount", "arguments", "cause"),
    [
        (READ_ONLY, "predict {model} {photos} --output disk/a.json", "disk: Read-only file system"),
        (FULL, "export {model} --output disk/a.onnx", "disk: No space left on device"),
        (READ_ONLY, "run data.images={photos} output=disk/run", "Read-only file system"),
        (FULL, "run data.images={photos} output=disk/run", "No space left on device"),
    ],
    ids=range(4),
)
def test_a_disk_that_takes_nothing_is_one_line_before_any_model(mount, arguments, cause, model, photos, tmp_path):
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, mount], cwd=tmp_path).returncode:
        pytest.skip("needs mount namespaces")
    code = "import sys; sys.modules.update(torch=None, ray=None); from bfdet_ray.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *arguments.format(model=model, photos=photos).split()]
    done = subprocess.run(
        [*ISOLATE, f'{mount}; exec "$@"', "sh", *command], cwd=tmp_path, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line
