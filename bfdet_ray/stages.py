"""Every stage, with exactly what it depends on. Asking for one runs the earlier ones that are out of date.

A stage's code is imported only when it has to run, so that a finished run is checked without loading torch or Ray.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache, cached_property
from typing import TYPE_CHECKING

from pydantic import BaseModel

from bfdet_ray.checks import check_classes, check_locations
from bfdet_ray.data.index import Source, build_index
from bfdet_ray.data.names import EVERYDAY_NAMES, without
from bfdet_ray.errors import BFDetError
from bfdet_ray.labelling import export
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.model_folder import CARD
from bfdet_ray.runtime.run import Run, Stage
from bfdet_ray.runtime.storage import Row

if TYPE_CHECKING:
    from bfdet_ray.detectors.features import FeatureCache
    from bfdet_ray.llm.client import NameClient

MODEL_FILE = f"model/{CARD}"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"


def _pick(section: BaseModel, names: str) -> Row:
    return {name: getattr(section, name) for name in names.split()}


def _locations(index: Stage) -> dict[int, str]:
    shards = range(len(index.summary["shard_sizes"]))
    records = (record for shard in shards for record in index.rows(shard, ["image_id", "file_name"]))
    return {record["image_id"]: f"{index.summary['images']}/{record['file_name']}" for record in records}


class Stages:
    def __init__(self, run: Run) -> None:
        self.run, self.config = run, run.config

    def check(self) -> None:
        """All that can be refused before a model loads."""
        check_locations(self.config)
        check_classes(self.config, self.known, self.index.summary, self.val_index.summary if self.val_index else None)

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

        _ = self.llm_files  # A misspelt LLM is refused now, and not after the pass over the photos.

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
        asking = [self._llm_identity, config.llm.sampling, config.seed, config.data.novel]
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
            return scenes, self.run.stage(
                "objects", [scenes, _pick(label, "beta n_fr max_prompts pool")], build_objects
            )

    @cached_property
    def vocabulary(self) -> Stage:
        label, objects = self.config.label, self.discovery and self.discovery[1]
        inputs: list[object] = [self.regions, objects, label.vocabulary, self.config.data.novel]
        inputs += [objects and _pick(label, "min_name_score merge_ratio")]

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.vocabulary import build_vocabulary

            return build_vocabulary(
                self.run, self.index, self.regions, self.discovery, self.known, self.weights, self.clip, folder
            )

        return self.run.stage("vocabulary", inputs, build)

    @cached_property
    def matches(self) -> Stage:
        def build(folder: str) -> Row:
            from bfdet_ray.labelling.matching import match_boxes

            objects = self.discovery and self.discovery[1]
            return match_boxes(self.run, self.index, self.regions, objects, self.vocabulary, folder)

        settings = _pick(self.config.label, "pool omega theta scale rivals")
        return self.run.stage("matches", [self.vocabulary, settings], build)

    @cached_property
    def labels(self) -> Stage:
        def build(_: str) -> Row:
            location = f"{self.run.folder}/{export.FILE}"
            summary = export.export_labels(self.config, self.index, self.matches, self.known, location)
            self._withdraw(REPORT_FILE)
            return summary

        return self.run.stage("labels", [self.matches, self.config.label.min_score], build, export.FILE)

    @cached_property
    def model(self) -> Stage:
        def build(folder: str) -> Row:
            from bfdet_ray.training.loop import Job, train_detector
            from bfdet_ray.training.samples import TrainingPhotos

            photos = TrainingPhotos(self.index, self.matches, frozenset(self._held_back))
            found, cache = list(self.labels.summary["counts"]), self._features(self.index)
            key = storage.fingerprint(self.labels.key, self._training)
            job = Job(self.config, photos, self.known, found, self.weights, cache, key, folder)
            summary = train_detector(self.run, job)
            self._withdraw(REPORT_FILE, METRICS_FILE)
            return summary

        return self.run.stage("model", [self.labels, self._training], build, MODEL_FILE)

    @cached_property
    def predictions(self) -> Stage | None:
        if not (val := self.val_index):
            return None

        def build(folder: str) -> Row:
            from bfdet_ray.evaluation.predictions import predict_index

            model = ModelFiles(self.model.folder, self.model.key)
            return predict_index(self.run, val, model, self._features(val), folder)

        return self.run.stage("predictions", [self.model, val], build)

    @cached_property
    def metrics(self) -> Row:
        """Scored and written to `metrics.json`."""
        scores: Row = dict.fromkeys(("novel_ap50", "known_ap50", "ap50", "images"))
        if (val := self.val_index) and (predictions := self.predictions):

            def build(_: str) -> Row:
                from bfdet_ray.evaluation.metrics import score_predictions

                return score_predictions(val, predictions, self.known, self.config.data.novel)

            scores = self.run.stage("scores", [predictions], build).summary
        metrics = scores | self.config.provenance | {"seed": self.config.seed, "steps": self.model.summary["steps"]}
        metrics["trained_on_validation"] = bool(self._in_validation) and not self._held_back
        storage.write_json(f"{self.run.folder}/{METRICS_FILE}", metrics)
        return metrics

    def write_report(self) -> str:
        from bfdet_ray.reporting import page

        trained = self.run.finished("model", [self.labels, self._training], MODEL_FILE)
        readers = (self.index, self.regions, self.val_index, self.predictions if trained else None)
        gated = (*(self.discovery or ()), self.vocabulary, self.labels)
        facts = {
            "labels": self.labels.summary,
            "metrics": self.metrics if trained else None,
            "gates": [gate for stage in gated for gate in stage.summary["gates"]],
            "merged": self.vocabulary.summary["merged"],
            "skipped": [line for stage in readers if stage for line in stage.summary["skipped"]],
        }
        location = f"{self.run.folder}/{REPORT_FILE}"
        page.write_report(self.config, self.index, self.matches, facts, location)
        return location

    def _withdraw(self, *names: str) -> None:
        """Remove published files that describe a result which has just been replaced."""
        for name in names:
            storage.delete(f"{self.run.folder}/{name}")

    @cached_property
    def _in_validation(self) -> list[int]:
        """The ids of the photos to label that are validation photos too."""
        if not self.val_index:
            return []
        validated = set(_locations(self.val_index).values())
        return [image for image, location in _locations(self.index).items() if location in validated]

    @property
    def _held_back(self) -> list[int]:
        """Validation photos are labelled but not trained on, unless there are no others."""
        everything = len(self._in_validation) >= sum(self.regions.summary["shard_sizes"])
        return [] if everything else self._in_validation

    @property
    def _training(self) -> Row:
        """The settings that change the trained weights."""
        neutral = {"workers", "checkpoint_every", "cache_gb"}
        return {"seed": self.config.seed, "held_back": self._held_back, **self.config.train.model_dump(exclude=neutral)}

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
