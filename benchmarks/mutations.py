"""Checks the tests by breaking the code: each fault goes into a copy of the tree, where its area's tests must fail.

    python benchmarks/mutations.py [WORD ...]

With words, it tries only the faults whose description has one of them. It needs the default detector's tokenizer.
"""

import argparse
import gc
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]
COPIED = ("benchmarks", "bfdet_ray", "configs", "tests")
# Importing these takes longer than the tests do, so it is done once. The package itself must come from each copy.
PRELOADED = ["boto3", "hypothesis", "inflect", "open_clip", "pytest", "ray.data", "ray.train", "scipy.optimize"]
PRELOADED += ["transformers.models.owlvit.modeling_owlvit", "transformers.models.auto.tokenization_auto"]
# The tests on real data and real weights are too slow for this.
QUICK = ["-m", "not realdata", "-k", "not real_image_tower and not cached_and_uncached"]


class Fault(NamedTuple):
    description: str
    file: str
    right: str
    wrong: str
    tests: str


FAULTS = [
    Fault(
        "method: Eq. 4 grows a region twice too far",
        "method/regions.py",
        "* gamma / 2",
        "* gamma",
        "method",
    ),
    Fault(
        "method: Eq. 8's gate reads another scene's score",
        "method/scenes.py",
        "order[probabilities[order] > alpha]",
        "order[probabilities[:most] > alpha]",
        "method",
    ),
    Fault(
        "method: Eq. 13 multiplies by the temperature",
        "method/loss.py",
        "names) / tau",
        "names) * tau",
        "method",
    ),
    Fault(
        "method: the two limits for a repeated annotation are swapped",
        "method/matching.py",
        "same_name, SAME_NAME_IOU, REPEAT_IOU",
        "same_name, REPEAT_IOU, SAME_NAME_IOU",
        "method",
    ),
    Fault(
        "method: Eq. 15's weight misses the pseudo-labels' objectness loss",
        "training/step.py",
        "name in (PSEUDO_LOSS, PSEUDO_OBJECTNESS)",
        "name == PSEUDO_LOSS",
        "training/test_step.py",
    ),
    Fault(
        "leak: a held-out name stays in an example's question",
        "method/prompts.py",
        '_stems(f"{asked} {answer}")',
        "_stems(answer)",
        "method",
    ),
    Fault(
        "leak: LVIS's rare classes stay in the index",
        "data/contents.py",
        "(*self.held_out, *selection.ignored)",
        "(*selection.held_out, *selection.ignored)",
        "data/test_index.py",
    ),
    Fault(
        "resume: a stage's key leaves out the earlier stages",
        "runtime/run.py",
        "part.key if isinstance(part, Stage) else part for part in inputs",
        "part for part in inputs if not isinstance(part, Stage)",
        "runtime/test_run.py",
    ),
    Fault(
        "resume: a stage's old receipt outlasts an interrupted rebuild",
        "runtime/run.py",
        "storage.delete(marker)",
        "pass",
        "runtime/test_run.py",
    ),
    Fault(
        "resume: a file that changes but keeps its size counts as the same",
        "runtime/storage.py",
        "{entry.size}-{entry.mtime_ns}",
        "{entry.size}",
        "runtime/test_storage.py",
    ),
    Fault(
        "resume: the optimiser starts afresh",
        "training/step.py",
        'self.optimiser.load_state_dict(state["optimiser"])',
        "pass",
        "training/test_step.py",
    ),
    Fault(
        "resume: training goes on from the oldest checkpoint",
        "training/checkpoints.py",
        "max(whole_checkpoints(",
        "min(whole_checkpoints(",
        "training/test_checkpoints.py",
    ),
    Fault(
        "resume: tidying deletes the newest checkpoint",
        "training/checkpoints.py",
        "[-KEPT:]",
        "[:KEPT]",
        "training/test_checkpoints.py",
    ),
    Fault(
        "resume: an unfinished run accepts other train settings",
        "training/unfinished.py",
        '"label.", "train.",',
        '"label.",',
        "training/test_unfinished.py",
    ),
    Fault(
        "resume: an unfinished run accepts other labels",
        "training/unfinished.py",
        '_name(earlier["checkpoints"]) != _name(checkpoints)',
        "False",
        "training/test_unfinished.py",
    ),
    Fault(
        "resume: every epoch has the same order",
        "training/order.py",
        "default_rng([seed, epoch])",
        "default_rng(seed)",
        "training/test_order.py",
    ),
    Fault(
        "readers: a COCO annotation's own area gives way to its box's",
        "data/coco.py",
        " if each.area is None else each.area",
        "",
        "data/test_coco.py",
    ),
    Fault(
        "readers: a YOLO polygon's y is scaled by the width",
        "data/yolo_labels.py",
        "size[axis % 2]",
        "size[0]",
        "data/test_folders.py",
    ),
    Fault(
        "readers: a difficult VOC object is taught",
        "data/voc.py",
        'in ("1", "true")',
        '== "true"',
        "data/test_folders.py",
    ),
    Fault(
        "readers: EXIF's mirrored quarter turns keep their width and height",
        "data/images.py",
        "in (5, 6, 7, 8)",
        "in (6, 8)",
        "data/test_images.py",
    ),
]


def broken_source(fault):
    source = (ROOT / "bfdet_ray" / fault.file).read_text()
    if (count := source.count(fault.right)) != 1:
        sys.exit(f"bfdet_ray/{fault.file} has {fault.right!r} {count} times, not once: update '{fault.description}'")
    return source.replace(fault.right, fault.wrong)


class FirstFailure:
    """A pytest plugin. An error in an import or a fixture does not count as catching a fault."""

    test = None

    def pytest_runtest_logreport(self, report):
        if report.failed and report.when == "call":
            self.test = report.nodeid


def run_tests(tree, tests):
    """In a process of its own. Gives the test that failed, or None if all passed."""
    os.chdir(tree)
    gc.freeze()  # Or pytest's collections walk through all that was preloaded.
    os.environ.update(PYTHONPATH=str(tree), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ.pop("PYTEST_ADDOPTS", None)
    failure, log = FirstFailure(), tree / "pytest.log"
    with log.open("w") as file, redirect_stdout(file):
        status = pytest.main(["-xq", "--tb=line", *QUICK, *(f"tests/{each}" for each in tests)], [failure])
    if status and not failure.test:
        raise RuntimeError(f"the tests could not run:\n{log.read_text()}")
    if not Path(sys.modules["bfdet_ray"].__file__).is_relative_to(tree):
        raise RuntimeError("the tests imported bfdet_ray from outside the copy")
    return failure.test


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words or [""]
    sources = {fault: broken_source(fault) for fault in FAULTS if any(word in fault.description for word in words)}
    if not sources:
        parser.error("no fault has any of these words")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        sound = Path(scratch, "sound").resolve()
        for name in COPIED:
            shutil.copytree(ROOT / name, sound / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", sound)
        if failed := pool.submit(run_tests, sound, sorted({fault.tests for fault in sources})).result():
            sys.exit(f"{failed} fails without any fault")
        print("The unbroken copy passes.", flush=True)
        caught = 0
        for number, (fault, source) in enumerate(sources.items()):
            tree = shutil.copytree(sound, sound.with_name(f"fault-{number}"))
            (tree / "bfdet_ray" / fault.file).write_text(source)
            failed = pool.submit(run_tests, tree, [fault.tests]).result()
            print(f"{fault.description}\n    {f'caught by {failed}' if failed else 'SURVIVED'}", flush=True)
            caught += bool(failed)
    print(f"{caught} of {len(sources)} faults were caught.")
    sys.exit(caught < len(sources))


if __name__ == "__main__":
    main()
