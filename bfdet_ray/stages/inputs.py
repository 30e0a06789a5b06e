"""The user's data, checked and indexed."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cached_property
from hashlib import sha256
from typing import Literal

from bfdet_ray.data.index import Selection, Source, build_index
from bfdet_ray.data.names import EVERYDAY_NAMES, without
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Run, Stage


class InputStages:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config

    @cached_property
    def index(self) -> Stage:
        data = self.config.data
        selection = Selection(data.novel, data.hold_out_rare, data.ignored, data.skip_empty)
        return self._index("index", data.images, data.annotations, selection)

    @cached_property
    def val_index(self) -> Stage | None:
        data = self.config.data
        if not data.val_annotations:
            return None
        selection = Selection(ignored=data.ignored, skip_empty=data.skip_empty)
        return self._index("val-index", data.val_images or data.images, data.val_annotations, selection)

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
        return self.run.stage("weak-index", inputs, build)

    @property
    def held_out(self) -> list[str]:
        return list(self.index.summary["held_out"])

    @cached_property
    def known(self) -> list[str]:
        data = self.config.data
        names = self.index.summary["annotated"] or data.known or without(EVERYDAY_NAMES, data.novel)
        if not names:
            raise BFDetError("data.novel holds every built-in known name; give data.known")
        return list(names)

    @cached_property
    def in_validation(self) -> list[int]:
        """The ids of the photos to label that are validation photos too."""
        if not self._validated:
            return []
        return [image for image, location in _locations(self.index).items() if location in self._validated]

    @property
    def held_back(self) -> list[int]:
        """Validation photos are labelled but not trained on, unless there are no others."""
        everything = len(self.in_validation) >= sum(self.index.summary["shard_sizes"])
        return [] if everything else self.in_validation

    @cached_property
    def _validated(self) -> set[str]:
        return set(_locations(self.val_index).values()) if self.val_index else set()

    @property
    def _kept_from_training(self) -> set[str]:
        return set() if self.in_validation and not self.held_back else self._validated

    def _index(self, name: str, images: str, annotations: str | None, selection: Selection) -> Stage:
        source, limit = Source.scan(images, annotations), self.config.data.max_unreadable
        self.run.claim_folder()
        inputs = [source.key, asdict(selection), limit]

        def build(folder: str) -> storage.Row:
            summary = build_index(source, selection, limit, folder)
            shards = (
                storage.read_bytes(storage.shard_path(folder, each)) for each in range(len(summary["shard_sizes"]))
            )
            return summary | {"digest": storage.fingerprint(summary, [sha256(each).hexdigest() for each in shards])}

        # Later stages follow what the index holds, so that a photo which it does not list retrains nothing.
        stage = self.run.stage(name, inputs, build)
        return replace(stage, key=stage.summary["digest"])


def _locations(index: Stage) -> dict[int, str]:
    shards = range(len(index.summary["shard_sizes"]))
    records = (record for shard in shards for record in index.rows(shard, ["image_id", "file_name"]))
    return {record["image_id"]: f"{index.summary['images']}/{record['file_name']}" for record in records}
