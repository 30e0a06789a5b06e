"""The base detector: pretrained, loaded, or trained on the known classes. And what is derived from it alone."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING

from bfdet_ray.config import Config, Schedule, TrainConfig
from bfdet_ray.detectors.origin import Origin, find_origin
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.hub import ModelFiles, pin
from bfdet_ray.runtime.run import REVISION, Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.stages.inputs import InputStages

if TYPE_CHECKING:
    from bfdet_ray.detectors.features import FeatureCache
    from bfdet_ray.detectors.lessons import Course


class BaseStages(InputStages):
    @cached_property
    def origin(self) -> Origin:
        return find_origin(self.config, self.held_out)

    @cached_property
    def weights(self) -> ModelFiles:
        config = self.config
        if not config.detector.is_strict:
            return pin(str(config.detector.weights))
        if self.origin.weights:
            stage = self.run.stage("base", [self.origin.key, self.known], self._load_base)
        else:
            inputs = [self.index, self.origin.key, config.precision, self.training_key(config.base)]
            stage = self.run.stage("base", inputs, self._train_base)
        return ModelFiles(f"{stage.folder}/model", stage.key)

    @cached_property
    def teacher(self) -> Stage | None:
        if self.config.detector.host != "vild":
            return None
        given, width = self.config.data.teacher_vectors, self.origin.blueprint.clip_config["model_cfg"]["embed_dim"]

        def build(folder: str) -> Row:
            from bfdet_ray.labelling.teacher import derive_teacher, import_teacher

            if given:
                return import_teacher(given, self.index, width, folder)
            return derive_teacher(self.run, self.index, self.weights, self.origin.clip, folder)

        source = [given, storage.stamps(given), width] if given else self.backbone_key
        return self.run.stage("teacher", [self.index, source], build)

    @property
    def backbone_key(self) -> list[str]:
        return [self.config.detector.kind, self.weights.revision, self.config.precision]

    def training_key(self, schedule: Schedule) -> Row:
        """The settings that change the trained weights."""
        neutral = {"workers", "checkpoint_every", "cache_gb", "labels", "compile"}
        return {"seed": self.config.seed, "held_back": self.held_back, **schedule.model_dump(exclude=neutral)}

    def course(self, base: bool) -> Course:
        from bfdet_ray.detectors.lessons import Course

        counts = [self.index.summary["image_counts"].get(name, 1) for name in self.known]
        return Course(
            self.known, [], counts, bool(self.index.summary["annotated"]), base, precision=self.config.precision
        )

    def features(self, index: Stage) -> FeatureCache | None:
        """The cache for an index's photos, unless training changes the backbone."""
        from bfdet_ray.detectors.features import FeatureCache

        train, detector = self.config.train, self.config.detector
        if train.scope != "heads" or not detector.traits.caches_features:
            return None
        # What frozen_clip learns leaves its features as they are.
        key = (
            [self.origin.clip.revision, detector.image_size, self.config.precision]
            if detector.is_strict
            else self.backbone_key
        )
        folder = f"{self.run.cache}/features-{storage.fingerprint(REVISION, key, index.summary['images'])}"
        return FeatureCache(folder, int(train.cache_gb * 1e9), sum(index.summary["shard_sizes"]))

    def before_long_work(self) -> None:
        """Refuse what a later stage would find lacking only after it."""

    def _train_base(self, folder: str) -> Row:
        from bfdet_ray.training.job import Job
        from bfdet_ray.training.loop import Places, train_detector
        from bfdet_ray.training.photos import TrainingPhotos

        self.before_long_work()
        train = TrainConfig(**self.config.base.model_dump(), scope="all", bfdet_weight=0)
        photos = TrainingPhotos(self.index, None, None, frozenset(self.held_back), train.repeat_threshold)
        job = Job(
            self.config, train, self.course(base=True), self.origin.build, photos, cache=self.features(self.index)
        )
        return train_detector(self.run, job, Places(f"{folder}/checkpoints", f"{folder}/model"))

    def _load_base(self, folder: str) -> Row:
        from bfdet_ray.runtime.shards import on_worker

        on_worker(self.run, "base", partial(_publish, self.origin, self.config, self.course(base=True), folder))
        return {}


def _publish(origin: Origin, config: Config, course: Course, folder: str) -> None:
    from bfdet_ray.training.job import publish_detector

    publish_detector(origin.build(), config, course, 0, f"{folder}/model")
