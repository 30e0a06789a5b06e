"""From the base detector's boxes to `labels/coco.json`."""

from __future__ import annotations

from contextlib import ExitStack, closing
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from pydantic import BaseModel

from bfdet_ray.labelling import export
from bfdet_ray.llm.arguments import identity, pin_llm
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.stages.base import BaseStages

if TYPE_CHECKING:
    from bfdet_ray.llm.client import NameClient

REPORT_FILE = "report.html"


def _pick(section: BaseModel, names: str) -> Row:
    return {name: getattr(section, name) for name in names.split()}


class LabellingStages(BaseStages):
    _labels_wanted = False

    @cached_property
    def clip(self) -> ModelFiles | None:
        label = self.config.label
        return pin(self.config.vlm.model) if label.discovers or label.matcher == "clip" else None

    @cached_property
    def llm_files(self) -> ModelFiles | None:
        llm = self.config.llm
        return pin_llm(llm.model, llm.engine) if self.config.label.discovers and not llm.url else None

    @cached_property
    def regions(self) -> Stage:
        config, label = self.config, self.config.label
        _ = self.clip, self.llm_files  # A misspelt model is refused now, and not after base training.
        self._labels_wanted = True
        inputs: list[object] = [self.index, self.known, self.backbone_key, config.detector.proposals, label.matcher]
        inputs += [self.clip and self.clip.revision]
        inputs += [label.discovers and _pick(label, "gamma theta max_regions max_context")]

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.regions import find_regions

            self.before_long_work()
            cache = self.features(self.index)
            return find_regions(self.run, self.index, self.known, self.weights, self.clip, cache, folder)

        return self.run.stage("regions", inputs, build)

    @cached_property
    def discovery(self) -> tuple[Stage, Stage] | None:
        """Scenes, then objects. They share one LLM service, which is gone before training needs its GPU."""
        config, label, clip = self.config, self.config.label, self.clip
        if not label.discovers or not clip:
            return None
        regions = self.regions
        asking = [self._llm_identity, config.llm.sampling, config.seed, self.held_out]
        with ExitStack() as service:
            llm = cache(lambda: self.llm_client(service))

            def build_scenes(folder: str) -> Row:
                from bfdet_ray.labelling.scenes import find_scenes

                return find_scenes(self.run, regions, self.known, self.held_out, llm(), clip, folder)

            def build_objects(folder: str) -> Row:
                from bfdet_ray.labelling.objects import find_objects

                return find_objects(self.run, self.index, regions, scenes, llm(), clip, folder)

            settings = _pick(label, "scenes alpha n_bg n_q scale centred max_scenes")
            scenes = self.run.stage("scenes", [regions, asking, settings], build_scenes)
            return scenes, self.run.stage(
                "objects", [scenes, _pick(label, "beta n_fr max_prompts pool")], build_objects
            )

    @cached_property
    def vocabulary(self) -> Stage:
        label, objects = self.config.label, self.discovery and self.discovery[1]
        inputs: list[object] = [self.regions, objects, label.vocabulary, self.held_out]
        inputs += [objects and _pick(label, "min_name_score merge_ratio")]

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.vocabulary import build_vocabulary

            return build_vocabulary(
                self.run, self.index, self.regions, self.discovery, self.known, self.weights, self.clip, folder
            )

        return self.run.stage("vocabulary", inputs, build)

    @cached_property
    def matches(self) -> Stage:
        if given := self.config.train.labels:

            def read(folder: str) -> Row:
                from bfdet_ray.labelling.imported import import_labels

                return import_labels(given, self.index, self.known, self.config.data.ignored, folder)

            return self.run.stage("imported", [self.index, self.known, given, storage.stamps(given)], read)

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.matching import match_boxes

            objects = self.discovery and self.discovery[1]
            return match_boxes(self.run, self.index, self.regions, objects, self.vocabulary, folder)

        settings = _pick(self.config.label, "pool omega theta scale rivals")
        return self.run.stage("matches", [self.vocabulary, settings], build)

    @cached_property
    def reviewed(self) -> Stage:
        if not (given := self.config.label.review):
            return self.matches
        from bfdet_ray.labelling.review import apply_review

        inputs = [self.matches, storage.fingerprint(storage.read_bytes(given).hex())]
        return self.run.stage("review", inputs, partial(apply_review, given, self.index, self.matches, self.known))

    @property
    def min_score(self) -> float:
        return self.config.label.min_score

    @cached_property
    def labels(self) -> Stage:
        def build(_: str) -> Row:
            location = f"{self.run.folder}/{export.FILE}"
            summary = export.export_labels(self.config, self.index, self.reviewed, self.known, location)
            self.withdraw(REPORT_FILE)
            return summary

        return self.run.stage("labels", [self.reviewed, self.min_score], build, export.FILE)

    def withdraw(self, *names: str) -> None:
        """Remove published files that describe a result which has just been replaced."""
        for name in names:
            storage.delete(f"{self.run.folder}/{name}")

    @property
    def _llm_identity(self) -> str:
        return identity(self.config.llm, self.llm_files)

    def before_long_work(self) -> None:
        if self._labels_wanted and self.llm_files and self.config.llm.engine == "vllm":
            capacity = self.run.cluster
            from bfdet_ray.llm.service import placement

            placement("vllm", capacity)  # It refuses a cluster that has no GPU or no vLLM.

    def llm_client(self, service: ExitStack) -> NameClient:
        from bfdet_ray.llm.client import NameClient
        from bfdet_ray.llm.endpoints import Endpoint, UrlEndpoint

        @cache
        def endpoint() -> Endpoint:
            if not self.llm_files:
                return UrlEndpoint(self.config.llm)
            capacity = self.run.cluster
            from bfdet_ray.llm.borrowing import ClusterEndpoint

            return service.enter_context(closing(ClusterEndpoint(self.config.llm, self.llm_files, capacity)))

        answers = f"{self.run.folder}/cache/llm"
        return NameClient(self.config.llm, self._llm_identity, self.config.seed, answers, endpoint)

    @property
    def readers(self) -> list[Stage]:
        """The stages that have opened the photos to label."""
        return [self.index] if self.config.train.labels else [self.index, self.regions]
