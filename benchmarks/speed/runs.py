"""A finished `bfdet label` run, and the commands that follow one."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from benchmarks.labelling import draws
from benchmarks.speed.bench import BFDET, Bench
from benchmarks.speed.photos import Photos
from benchmarks.speed.tracing import Trace
from bfdet_ray.evaluation.bootstrap import Estimate


@dataclass(frozen=True)
class Labelling:
    """It looks for the novel names. With `owl` it gets a bare folder, and with `frozen_clip` the known boxes too."""

    bench: Bench
    kind: str
    count: int

    @property
    def folder(self) -> Path:
        return self.bench.output / f"{self.kind}-{self.count}"

    @property
    def photos(self) -> Photos:
        return Photos(self.bench, self.folder)

    def first(self) -> Trace:
        def prepare() -> None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.photos.fill(self.count)

        return self.bench.python(f"{self.kind}, {self.count} photos", *self._command(), prepare=prepare)

    def then(self, title: str, *settings: str, added: int = 0) -> Trace:
        """Each such command starts from the run as the first one left it."""
        self.first()
        run, finished = self.folder / "run", self.folder / "finished"

        def prepare() -> None:
            if not finished.exists():
                run.rename(finished)
            shutil.rmtree(run, ignore_errors=True)
            shutil.copytree(finished, run, symlinks=True)
            if added or len(list(self.photos.images.iterdir())) != self.count:
                self.photos.fill(self.count + added)

        key = f"{self.kind}, {self.count} photos, {title}"
        return self.bench.python(key, *self._command(), *settings, prepare=prepare)

    def quality(self, theirs: Photos) -> tuple[str, Estimate | None]:
        """A sentence on both sides' novel AP50 on the photos that a loop did, and our lead, if it can be had."""

        def score() -> list[Estimate]:
            if not (every := self.folder / "every-label.json").exists():  # The timed command has cut the weak ones.
                self.then("every label", "label.min_score=0")
                shutil.copyfile(self.folder / "run/labels/coco.json", every)
            own, other = (
                draws(self.bench.shared, theirs.truth, labels, self.bench.classes["novel"])
                for labels in (every, theirs.labels)
            )
            return [Estimate.of(each) for each in (own, other, own - other)]

        with self.bench.attempt(f"the AP of {self.kind}"):
            scores = self.bench.once(f"{self.kind}, {self.count} photos, AP50 beside {theirs.folder.name}", score)
            own, other, lead = ("{:.1f} [{:.1f}, {:.1f}]".format(*each) for each in scores)
            photos = f"the loop's {len(list(theirs.images.iterdir())):,} photos"
            return f"Novel AP50 on {photos}: ours {own}, the loop {other}, difference {lead}.", Estimate(*scores[2])
        return "**The AP was not compared.**", None

    def _command(self) -> list[str]:
        known, novel = (",".join(self.bench.classes[group]) for group in ("known", "novel"))
        settings = [f"output={self.folder}/run", f"data.images={self.photos.images}", f"label.vocabulary={novel}"]
        if self.kind == "owl":
            return [*BFDET, "label", *settings, f"data.known={known}"]
        settings += [f"detector.kind={self.kind}", f"detector.weights={self.bench.base}", f"data.novel={novel}"]
        return [*BFDET, "label", *settings, f"data.annotations={self.photos.known}", "data.val_share=0"]


def loop(bench: Bench, name: str, count: int, **arguments: object) -> tuple[Trace, Photos]:
    """One of `programs/labelling.py`'s baselines on the first `count` photos, and those with its labels."""
    title = "-".join([name, *filter(None, [arguments.get("precision")]), str(count)])
    photos, names = Photos(bench, bench.output / title), bench.classes["known"] + bench.classes["novel"]
    arguments |= {"folder": photos.images, "listed": photos.known, "names": names, "output": photos.labels}
    return bench.program(title, f"labelling:{name}", lambda: photos.fill(count), **arguments), photos
