"""The trained detector and its scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from bfdet_ray.checks import check_locations
from bfdet_ray.data.contents import label_ids
from bfdet_ray.data.names import without
from bfdet_ray.data.photos import decodable
from bfdet_ray.detectors import check_installed, load_detector
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.access import check_access
from bfdet_ray.runtime.hub import ModelFiles
from bfdet_ray.runtime.model_folder import CARD, store_category_ids
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row
from bfdet_ray.stages.labelling import REPORT_FILE, LabellingStages

if TYPE_CHECKING:
    from bfdet_ray.detectors.protocol import Detector
    from bfdet_ray.evaluation.batches import Floats
    from bfdet_ray.training.job import Job

MODEL_FILE = f"model/{CARD}"
METRICS_FILE = "metrics.json"


class ResultStages(LabellingStages):
    def check(self) -> None:
        """All that can be refused before a model loads."""
        config = self.config
        check_access(config)
        check_locations(config)
        check_installed(config.detector.kind)
        # Reading these inputs checks them.
        _ = self.inputs
        _ = self.weak_index, config.train.labels and self.matches, config.data.teacher_vectors and self.teacher
        _ = config.detector.is_strict and self.origin
        if config.label.review:
            from bfdet_ray.labelling.decisions import read_review

            read_review(config.label.review)

    @cached_property
    def labeller(self) -> ModelFiles:
        if not self.relabelled:
            return self.weights
        earlier = ResultStages(self.run, self.relabelled - 1).model
        return ModelFiles(f"{earlier.folder}/model", earlier.key)

    @cached_property
    def model(self) -> Stage:
        return self.run.stage("model", self.model_inputs, self._train, MODEL_FILE if self.is_last else "")

    @cached_property
    def predictions(self) -> Stage | None:
        return self._predict("predictions", ModelFiles(self.model.folder, self.model.key)) if self.val_index else None

    @cached_property
    def base_scores(self) -> Row | None:
        """The detector's scores before it saw a pseudo-label."""
        return self._score("base-scores", self._predict("base-predictions", self.weights)) if self.val_index else None

    @cached_property
    def metrics(self) -> Row:
        """Scored and written to `metrics.json`."""
        scores: Row = dict.fromkeys(("novel_ap50", "known_ap50", "ap50", "images"))
        if self.predictions:
            scores = self._score("scores", self.predictions)
        metrics = scores | self.config.provenance | {"seed": self.config.seed, "steps": self.model.summary["steps"]}
        if "merge" in self.config.detector.traits.keys:
            metrics["merge"] = self.config.detector.merge
        metrics["trained_on_validation"] = bool(self.in_validation) and not self.held_back
        storage.write_json(f"{self.run.folder}/{METRICS_FILE}", metrics)
        return metrics

    def resampled_scores(self) -> dict[str, Floats]:
        """AP50 by group of classes: on all the validation photos, and then on each bootstrap sample."""
        from bfdet_ray.evaluation.metrics import resampled_scores

        assert self.val_index and self.predictions
        return resampled_scores(self.val_index, self.predictions, self.known, self.held_out)

    def _predict(self, name: str, model: ModelFiles) -> Stage:
        val, detector = self.val_index, self.config.detector
        assert val

        def build(folder: str) -> Row:
            from bfdet_ray.evaluation.predictions import predict_index

            return predict_index(self.run, val, model, self.known, self.features(val), folder)

        inputs = [model.revision, self.known, self.config.precision, val, detector.detections, detector.merge]
        return self.reading(name, inputs, build, decodable)[0]

    def _score(self, name: str, predictions: Stage) -> Row:
        def build(_: str) -> Row:
            from bfdet_ray.evaluation.metrics import score_predictions

            assert self.val_index
            return score_predictions(self.val_index, predictions, self.known, self.held_out, self.config.evaluator)

        return self.run.stage(name, [predictions, self.held_out, self.config.evaluator], build).summary

    @property
    def model_inputs(self) -> list[object]:
        return [self.labels, self.backbone_key, self.weak_index, self.teacher, self.training_key(self.config.train)]

    def job(self, open_detector: Callable[[], Detector]) -> Job:
        """The training run that starts from this detector."""
        from bfdet_ray.training.job import Job
        from bfdet_ray.training.photos import TrainingPhotos

        config, train, weak = self.config, self.config.train, self.weak_index
        course = replace(
            self.course(base=False),
            # Eq. 14's C is the known names and these. The control has none.
            learned=sorted(without(self.labels.summary["counts"], self.known)) if train.bfdet_weight else [],
            weak_names=weak.summary["names"] if weak else [],
            teacher=self.origin.clip if config.detector.on_detectron else None,
        )
        photos = TrainingPhotos(
            self.index, self.reviewed, self.teacher, frozenset(self.held_back), train.repeat_threshold, self.min_score
        )
        weak_photos = TrainingPhotos(weak) if weak else None
        return Job(config, train, course, open_detector, photos, weak_photos, self.features(self.index))

    def _train(self, folder: str) -> Row:
        from bfdet_ray.training.loop import Places, train_detector

        job = self.job(partial(_open, self.config.detector.kind, self.weights, self.config.precision))
        if not self.is_last:
            return train_detector(self.run, job, Places(f"{folder}/checkpoints", f"{folder}/model"))
        key = self.run.key("model", self.model_inputs)
        summary = train_detector(self.run, job, Places(f"{self.run.folder}/checkpoints/{key}", folder))
        store_category_ids(folder, label_ids(self.index.summary, self.labels.summary["counts"]))
        earlier = {name.partition("/")[0] for name in storage.list_files(f"{self.run.folder}/checkpoints")} - {key}
        self.withdraw(REPORT_FILE, METRICS_FILE, *(f"checkpoints/{name}" for name in earlier))
        return summary


def _open(kind: str, weights: ModelFiles, precision: str) -> Detector:
    """On a worker, which may first have to download the folder."""
    return load_detector(kind, weights.folder, precision)
