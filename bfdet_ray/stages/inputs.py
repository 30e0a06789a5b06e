"""The user's data, checked and indexed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from typing import Literal

from bfdet_ray.checks import class_problems, id_conflicts, report_findings, split_notice, vocabulary_findings
from bfdet_ray.data.checking import check_source, read_photos
from bfdet_ray.data.contents import Selection
from bfdet_ray.data.index import write_index
from bfdet_ray.data.names import EVERYDAY_NAMES, without
from bfdet_ray.data.overlap import find_overlap
from bfdet_ray.data.photos import repaired
from bfdet_ray.data.problems import BadData, Findings
from bfdet_ray.data.source import Source
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.run import Run, Stage

MOST_REPAIRS = 10


@dataclass(frozen=True)
class Checked:
    """A set of photos that has passed its check. The stage's summary has all that its index's will."""

    source: Source
    selection: Selection
    stage: Stage
    repairs: list[list[str]]


@dataclass(frozen=True)
class Inputs:
    train: Checked
    val: Checked | None
    known: list[str]
    in_validation: list[int]


class InputStages:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config

    @cached_property
    def inputs(self) -> Inputs:
        """Check the photos, the annotations and the names, and tell of every problem at once. It writes no index."""
        config, data, findings = self.config, self.config.data, vocabulary_findings(self.config)
        train = self._attempt(findings, self._check_train)
        val = self._attempt(findings, self._check_val)
        known: list[str] = []
        shared: list[int] = []
        if train:
            summary = train.stage.summary
            known = list(summary["annotated"] or data.known or without(EVERYDAY_NAMES, data.novel))
            if val or not data.val_annotations:
                findings.errors += class_problems(config, known, summary, val.stage.summary if val else None)
            if val:
                findings.errors += id_conflicts(config, summary, val.stage.summary)
            shared = self._overlap(train, val, findings) if val else _split_ids(train)
        report_findings(self.run, findings)
        assert train
        if not val and (notice := split_notice(config, train.stage.summary)):
            console.say(notice)
        return Inputs(train, val, known, shared)

    @cached_property
    def index(self) -> Stage:
        return self._index("index", self.inputs.train)

    @cached_property
    def val_index(self) -> Stage | None:
        train, val = self.inputs.train, self.inputs.val
        if val:
            return self._index("val-index", val)
        if not self.in_validation:
            return None
        return self._index("val-index", replace(train, selection=self._val_selection), only_split=True)

    @cached_property
    def weak_index(self) -> Stage | None:
        """The host's captioned or labelled photos."""
        data = self.config.data
        if not (file := data.captions or data.image_labels):
            return None
        kind: Literal["captions", "image_labels"] = "captions" if data.captions else "image_labels"
        source, excluded = Source.scan(data.weak_images or data.images, file), self._kept_from_training

        def build(folder: str) -> storage.Row:
            from bfdet_ray.data.weak import build_weak_index

            return build_weak_index(source, kind, data.caption_nouns, excluded, data.max_unreadable, folder)

        inputs = [source.key, kind, storage.stamps(data.caption_nouns), sorted(excluded), data.max_unreadable]
        return self.reading("weak-index", inputs, build)[0]

    @property
    def held_out(self) -> list[str]:
        return list(self.inputs.train.stage.summary["held_out"])

    @property
    def known(self) -> list[str]:
        return self.inputs.known

    @property
    def in_validation(self) -> list[int]:
        """The ids of the photos to label that are validation photos too."""
        return self.inputs.in_validation

    @property
    def held_back(self) -> list[int]:
        """Validation photos are labelled but not trained on, unless there are no others."""
        everything = len(self.in_validation) >= sum(self.inputs.train.stage.summary["shard_sizes"])
        return [] if everything else self.in_validation

    @property
    def _kept_from_training(self) -> set[str]:
        if self.in_validation and not self.held_back:
            return set()
        train, val = self.inputs.train, self.inputs.val
        return _locations(train, set(self.in_validation)) | (_locations(val) if val else set())

    @property
    def _val_selection(self) -> Selection:
        return Selection(ignored=self.config.data.ignored, skip_empty=self.config.data.skip_empty)

    @cached_property
    def _source(self) -> Source:
        return Source.scan(self.config.data.images, self.config.data.annotations)

    def _check_train(self) -> Checked:
        data = self.config.data
        selection = Selection(data.novel, data.hold_out_rare, data.ignored, data.skip_empty)
        splits = data.annotations and data.val_share and not (data.val_annotations or self._source.has_validation_part)
        share, seed = (data.val_share, self.config.seed) if splits else (0, 0)
        return self._check("check", self._source, selection, share, seed)

    def _check_val(self) -> Checked | None:
        data = self.config.data
        if data.val_annotations:
            images = data.val_images or data.images
            source = Source.scan(images, data.val_annotations).for_validation(shares_photos=images == data.images)
        elif self._source.has_validation_part:
            source = self._source.for_validation(shares_photos=False)
        else:
            return None
        return self._check("val-check", source, self._val_selection)

    def _check(self, name: str, source: Source, selection: Selection, share: float = 0, seed: int = 0) -> Checked:
        self.run.claim_folder()
        limit = self.config.data.max_unreadable
        build = partial(check_source, source, selection, limit, share=share, seed=seed)
        inputs = [source.key, asdict(selection), limit, share, seed]
        return Checked(source, selection, *self.reading(name, inputs, build))

    def reading(
        self,
        name: str,
        inputs: Sequence[object],
        build: Callable[[str], storage.Row],
        find_mended: Callable[[list[str]], list[str]] = repaired,
    ) -> tuple[Stage, list[list[str]]]:
        """A stage that skips photos. The end of a passing fault changes no stamp, so mended photos join its inputs."""
        repairs: list[list[str]] = []
        while True:
            stage = self.run.stage(name, [*inputs, *repairs], build)
            if len(repairs) == MOST_REPAIRS or not (mended := find_mended(stage.summary["skipped"])):
                return stage, repairs
            repairs.append(mended)

    def _attempt(self, findings: Findings, check: Callable[[], Checked | None]) -> Checked | None:
        try:
            if checked := check():
                summary = checked.stage.summary
                findings.add(Findings([], summary["skipped"], summary["checked"]["warnings"]))
            return checked
        except BadData as error:
            findings.add(error.findings)
        except BFDetError as error:
            findings.add(Findings([str(error)]))
        return None

    def _overlap(self, train: Checked, val: Checked, findings: Findings) -> list[int]:
        places = train.source.images, train.stage.folder, val.source.images, val.stage.folder
        shared = self.run.stage("overlap", [train.stage, val.stage], lambda _: find_overlap(*places)).summary["shared"]
        if len(shared) < sum(train.stage.summary["shard_sizes"]):
            problem = "is a validation photo too, so it is labelled but not trained on"
            findings.warnings += [f"{train.source.images}/{name} {problem}" for _, name in shared]
        elif not findings.errors:  # Otherwise there will be no scores.
            findings.warnings.append("every photo is a validation photo too, so the scores are of photos trained on")
        return [image for image, _ in shared]

    def _index(self, name: str, checked: Checked, only_split: bool = False) -> Stage:
        source, selection, check = checked.source, checked.selection, checked.stage
        inputs = [source.key, asdict(selection), self.config.data.max_unreadable, *[check] * only_split]
        inputs += checked.repairs

        def build(folder: str) -> storage.Row:
            skipped = [] if only_split else check.summary["skipped"]
            summary = write_index(source, selection, check.folder, skipped, folder, only_split)
            shards = (
                storage.read_bytes(storage.shard_path(folder, each)) for each in range(len(summary["shard_sizes"]))
            )
            return summary | {"digest": storage.fingerprint(summary, [sha256(each).hexdigest() for each in shards])}

        # Later stages follow what the index holds, so that a photo which it does not list retrains nothing.
        stage = self.run.stage(name, inputs, build)
        return replace(stage, key=stage.summary["digest"])


def _split_ids(train: Checked) -> list[int]:
    photos = read_photos(train.stage.folder, ["image_id", "validation"])
    return list(photos["image_id"].filter(photos["validation"]).to_pylist())


def _locations(checked: Checked, ids: set[int] | None = None) -> set[str]:
    photos = read_photos(checked.stage.folder, ["image_id", "file_name"]).to_pylist()
    return {f"{checked.source.images}/{each['file_name']}" for each in photos if ids is None or each["image_id"] in ids}
