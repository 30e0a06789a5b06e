"""Every stage, with exactly what it depends on. Asking for one runs the earlier ones that are out of date.

A stage's code is imported only when it has to run, so that a finished run is checked without loading torch or Ray.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from bfdet_ray.data.index import Source, build_index
from bfdet_ray.data.names import EVERYDAY_NAMES, name_key, without
from bfdet_ray.errors import BFDetError
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row

if TYPE_CHECKING:
    from bfdet_ray.detectors.features import FeatureCache
    from bfdet_ray.llm.client import NameClient


def _pick(section: BaseModel, names: str) -> Row:
    return {name: getattr(section, name) for name in names.split()}


class Stages:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config

    @cached_property
    def index(self) -> Stage:
        data = self.config.data
        return self._index("index", data.images, data.annotations, data.novel)

    @cached_property
    def val_index(self) -> Stage | None:
        data = self.config.data
        if not data.val_annotations:
            return None
        return self._index("val-index", data.val_images or data.images, data.val_annotations, [])

    @cached_property
    def known(self) -> list[str]:
        data = self.config.data
        names = self.index.summary["annotated"] or data.known or without(EVERYDAY_NAMES, data.novel)
        if not names:
            raise BFDetError("data.novel holds every built-in known name; give data.known")
        return list(names)

    @cached_property
    def weights(self) -> ModelFiles:
        return pin(self.config.detector.weights)

    @cached_property
    def clip(self) -> ModelFiles | None:
        label = self.config.label
        return pin(self.config.vlm.model) if label.discovers or label.matcher == "clip" else None

    @cached_property
    def llm_files(self) -> ModelFiles | None:
        llm = self.config.llm
        return pin(llm.model) if self.config.label.discovers and not llm.url else None

    @cached_property
    def regions(self) -> Stage:
        config, label = self.config, self.config.label
        inputs: list[object] = [self.index, self.known, self._backbone, config.detector.proposals, label.matcher]
        inputs += [self.clip and self.clip.revision]
        inputs += [label.discovers and _pick(label, "gamma theta max_regions max_context")]

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.regions import find_regions

            cache = self._features(self.index)
            return find_regions(self.run, self.index, self.known, self.weights, self.clip, cache, folder)

        return self.run.stage("regions", inputs, build)

    @cached_property
    def discovery(self) -> tuple[Stage, Stage] | None:
        """Scenes, then objects. They share one LLM service, which is gone before training needs its GPU."""
        config, label, clip = self.config, self.config.label, self.clip
        if not label.discovers or not clip:
            return None
        regions = self.regions
        asking = [self._llm_identity, _pick(config.llm, "temperature max_tokens"), config.seed, config.data.novel]
        with ExitStack() as service:
            llm = cache(lambda: self._llm(service))

            def build_scenes(folder: str) -> Row:
                from bfdet_ray.labelling.scenes import find_scenes

                return find_scenes(self.run, regions, self.known, llm(), clip, folder)

            def build_objects(folder: str) -> Row:
                from bfdet_ray.labelling.objects import find_objects

                return find_objects(self.run, self.index, regions, scenes, llm(), clip, folder)

            settings = _pick(label, "scenes alpha n_bg n_q scale centred max_scenes")
            scenes = self.run.stage("scenes", [regions, asking, settings], build_scenes)
            return scenes, self.run.stage("objects", [scenes, _pick(label, "beta n_fr")], build_objects)

    @property
    def _backbone(self) -> list[str]:
        return [self.config.detector.kind, self.weights.revision, self.config.precision]

    @property
    def _llm_identity(self) -> str:
        llm = self.config.llm
        return f"{llm.model} {llm.engine} {self.llm_files.revision}" if self.llm_files else f"{llm.model} {llm.url}"

    def _llm(self, service: ExitStack) -> NameClient:
        from bfdet_ray.llm.client import NameClient

        @cache
        def endpoint() -> str:
            if not self.llm_files:
                return str(self.config.llm.url)
            capacity = self.run.cluster
            from bfdet_ray.llm.service import deployed

            return service.enter_context(deployed(self.config.llm, self.llm_files, capacity))

        answers = f"{self.run.folder}/cache/llm"
        return NameClient(self.config.llm, self._llm_identity, self.config.seed, answers, endpoint)

    def _features(self, index: Stage) -> FeatureCache | None:
        """The cache for an index's photos, unless training changes the backbone."""
        from bfdet_ray.detectors.features import FeatureCache

        train = self.config.train
        if train.scope != "heads":
            return None
        folder = f"{self.run.folder}/cache/features-{storage.fingerprint(self._backbone, index.summary['images'])}"
        return FeatureCache(folder, int(train.cache_gb * 1e9), sum(index.summary["shard_sizes"]))

    def _index(self, name: str, images: str, annotations: str | None, held_out: list[str]) -> Stage:
        source, limit = Source.scan(images, annotations), self.config.data.max_unreadable
        self.run.claim_folder()
        return self.run.stage(
            name, [source.key, held_out, limit], lambda folder: build_index(source, held_out, limit, folder)
        )
