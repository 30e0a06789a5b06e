"""From the base detector's boxes to `labels/coco.json`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel

from bfdet_ray.data.photos import decodable
from bfdet_ray.detectors.origin import pin_resnet
from bfdet_ray.labelling import export
from bfdet_ray.labelling.models import Models
from bfdet_ray.llm.arguments import identity, pin_llm
from bfdet_ray.runtime import collector, seals, storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.stages.base import BaseStages

if TYPE_CHECKING:
    from bfdet_ray.llm.client import NameClient
    from bfdet_ray.runtime.shard_work import PhotoWorker

REPORT_FILE = "report.html"
PASS_FOLDER = "new"


def _pick(section: BaseModel, names: str) -> Row:
    return {name: getattr(section, name) for name in names.split()}


class Naming(NamedTuple):
    """One round of finding names and giving them to boxes."""

    discovery: tuple[Stage, Stage] | None  # Scenes, then objects.
    vocabulary: Stage
    matches: Stage


class LabellingStages(BaseStages):
    _labels_wanted = False

    def __init__(self, run: Run, relabelled: int | None = None) -> None:
        """These are the stages after `relabelled` rounds of self-training. Only the last round's are published."""
        super().__init__(run)
        self.relabelled = run.config.label.rounds if relabelled is None else relabelled
        self.is_last = self.relabelled == run.config.label.rounds

    @property
    def labeller(self) -> ModelFiles:
        """The detector whose boxes are labelled."""
        return self.weights

    @cached_property
    def clip(self) -> ModelFiles | None:
        label = self.config.label
        return pin(self.config.vlm.model) if label.discovers or (self.dense and label.effort.crops) else None

    @cached_property
    def dense(self) -> ModelFiles | None:
        if self.config.label.matcher != "clip":
            return None
        return (
            self.origin.clip
            if self.config.detector.kind == "frozen_clip"
            else pin_resnet("vlm.dense", self.config.vlm.dense)
        )

    @cached_property
    def models(self) -> Models:
        _ = self.clip, self.dense, self.llm_files  # A misspelt model is refused now, and not after base training.
        self._labels_wanted = True
        return Models(self.labeller, self.clip, self.dense)

    @cached_property
    def llm_files(self) -> ModelFiles | None:
        llm = self.config.llm
        return pin_llm(llm.model, llm.engine) if self.config.label.discovers and not llm.url else None

    @cached_property
    def regions(self) -> Stage:
        config, label = self.config, self.config.label
        models, effort = self.models, label.effort._replace(second_round=False)
        settings: list[object] = [self.known, config.detector.kind, config.precision, config.detector.proposals]
        settings += [[each and each.revision for each in (models.detector, models.clip, models.dense)]]
        settings += [effort if models.dense else effort[:2]]
        settings += [label.discovers and _pick(label, "gamma theta max_regions max_context")]

        built: list[str] = []

        def worker(folder: str) -> Callable[[], PhotoWorker]:
            with collector.paused():
                from bfdet_ray.labelling.regions import RegionWorker

            return partial(RegionWorker, config, self.known, models, self.features(self.index), folder, self.run.cache)

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.reuse import gather_regions

            self.before_long_work()
            built.append(folder)
            catalogues = f"{self.run.cache}/photos-{self.run.key('regions', [self.index.summary['images'], settings])}"
            return gather_regions(self.run, self.index, catalogues, worker, folder, f"{folder}/{PASS_FOLDER}")

        stage = self.reading("regions", [self.index, *settings], build, decodable)[0]
        # Not before the marker, or a fault could cost the whole pass. A run that shares the stages may delete it too.
        for folder in {stage.folder, *built}:
            with suppress(FileNotFoundError):
                storage.delete(f"{folder}/{PASS_FOLDER}")
        return stage

    @cached_property
    def naming(self) -> Naming:
        """Its rounds share one LLM service, which is gone before training needs its GPU."""
        label = self.config.label
        with ExitStack() as service:
            llm = cache(lambda: self.llm_client(service))
            discovery = self._discover(self.regions, llm)
            if discovery and label.effort.second_round:
                first = self._name(discovery).matches

                def build(folder: str) -> Row:
                    from bfdet_ray.labelling.contexts import add_contexts

                    return add_contexts(label, self.regions, first, self.known, folder)

                discovery = self._discover(self.run.stage("contexts", [first], build), llm)
        naming = self._name(discovery)
        if clips := sys.modules.get("bfdet_ray.vlm.clip"):  # A small job has loaded them in this process.
            clips.shared_clip.cache_clear()
        return naming

    @property
    def discovery(self) -> tuple[Stage, Stage] | None:
        return self.naming.discovery

    @property
    def vocabulary(self) -> Stage:
        return self.naming.vocabulary

    @cached_property
    def matches(self) -> Stage:
        if not (given := self.config.train.labels):
            return self.naming.matches

        def read(folder: str) -> Row:
            from bfdet_ray.labelling.imported import import_labels

            return import_labels(given, self.inputs.train.source, self.index, self.config.data.ignored, folder)

        return self.run.stage("imported", [self.index, self.known, given, storage.stamps(given)], read)

    @cached_property
    def reviewed(self) -> Stage:
        if not (given := self.is_last and self.config.label.review):
            return self.matches
        from bfdet_ray.labelling.review import apply_review

        inputs = [self.matches, storage.fingerprint(storage.read_bytes(given).hex())]
        return self.run.stage("review", inputs, partial(apply_review, given, self.index, self.matches, self.known))

    @property
    def min_score(self) -> float:
        return export.cut_in_force(self.config, self.matches)

    @cached_property
    def labels(self) -> Stage:
        def build(folder: str) -> Row:
            seals.keep_edited_labels(f"{folder}/coco.json", self.run.folder)
            summary = export.export_labels(self.config, self.index, self.reviewed, self.known, f"{folder}/coco.json")
            self.withdraw(REPORT_FILE)
            return summary

        return self.run.stage("labels", [self.reviewed, self.min_score], build, export.FILE if self.is_last else "")

    def _name(self, discovery: tuple[Stage, Stage] | None) -> Naming:
        label, objects = self.config.label, discovery and discovery[1]

        def build_vocabulary(folder: str) -> Row:
            from bfdet_ray.labelling.vocabulary import build_vocabulary

            return build_vocabulary(self.run, self.index, self.regions, discovery, self.known, self.models, folder)

        def build_matches(folder: str) -> Row:
            from bfdet_ray.labelling.matching import match_boxes

            return match_boxes(self.run, self.index, self.regions, objects, vocabulary, folder)

        inputs: list[object] = [self.regions, objects, label.vocabulary, self.held_out]
        inputs += [objects and _pick(label, "min_name_score merge_ratio part_share")]
        vocabulary = self.run.stage("vocabulary", inputs, build_vocabulary)
        settings = _pick(label, "pool omega theta scale rivals scene_prior")
        return Naming(discovery, vocabulary, self.run.stage("matches", [vocabulary, settings], build_matches))

    def _discover(self, contexts: Stage, llm: Callable[[], NameClient]) -> tuple[Stage, Stage] | None:
        config, label, clip = self.config, self.config.label, self.clip
        if not label.discovers or not clip:
            return None

        def build_scenes(folder: str) -> Row:
            from bfdet_ray.labelling.scenes import find_scenes

            return find_scenes(self.run, contexts, self.known, self.held_out, llm(), clip, folder)

        def build_objects(folder: str) -> Row:
            from bfdet_ray.labelling.objects import find_objects

            return find_objects(self.run, self.index, contexts, scenes, llm(), clip, folder)

        asking = [self._llm_identity, config.llm.sampling, config.seed, self.held_out]
        settings = _pick(label, "scenes alpha n_bg n_q scale centred max_scenes scene_choice")
        scenes = self.run.stage("scenes", [contexts, asking, settings], build_scenes)
        return scenes, self.run.stage("objects", [scenes, _pick(label, "beta n_fr max_prompts pool")], build_objects)

    def withdraw(self, *names: str) -> None:
        """Remove published files that describe a result which has just been replaced."""
        for name in names:
            storage.delete(f"{self.run.folder}/{name}")

    @property
    def _llm_identity(self) -> str:
        return identity(self.config.llm, self.llm_files)

    def before_long_work(self) -> None:
        if self._labels_wanted and self.config.label.discovers and self.config.llm.url:
            from bfdet_ray.llm.asking import check_url

            check_url(self.config.llm)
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

        answers = f"{self.run.cache}/llm"
        return NameClient(self.config.llm, self._llm_identity, self.config.seed, answers, endpoint)

    @property
    def readers(self) -> list[Stage]:
        """The stages that have opened the photos to label."""
        return [self.index] if self.config.train.labels else [self.index, self.regions]
