"""The report, which reads every other stage."""

from __future__ import annotations

from bfdet_ray.runtime import storage
from bfdet_ray.stages.labelling import REPORT_FILE
from bfdet_ray.stages.results import MODEL_FILE, ResultStages

TRAININGS = {"model": "Training", "base": "Base training"}


class Stages(ResultStages):
    def write_report(self) -> str:
        from bfdet_ray.reporting.gallery import Labelled
        from bfdet_ray.reporting.page import Facts, write_report

        # Asked only of a run that has a model, since the inputs include the teacher's stage.
        trained = storage.exists(f"{self.run.folder}/{MODEL_FILE}") and self.run.finished(
            "model", self.model_inputs, MODEL_FILE
        )
        metrics, base_scores = (self.metrics, self.base_scores) if trained else (None, None)
        readers = (*self.readers, self.weak_index, self.val_index, self.predictions if trained else None)
        discovery = None if self.config.train.labels else self.discovery
        named = [] if self.config.train.labels else [*(discovery or ()), self.vocabulary]
        counts, objects = self.labels.summary["counts"], discovery[1] if discovery else None
        done = self.run.done
        facts = Facts(
            gates=[gate for stage in (*named, self.labels) for gate in stage.summary["gates"]],
            seconds={name: stage.seconds for name, stage in done.items()},
            losses={title: done[name].summary.get("losses", []) for name, title in TRAININGS.items() if name in done},
            metrics=metrics,
            base_scores=base_scores,
            merged=self.vocabulary.summary["merged"] if named else {},
            dropped=self.vocabulary.summary["dropped"] if named else {},
            skipped=list(dict.fromkeys(line for stage in readers if stage for line in stage.summary["skipped"])),
        )
        labelled = Labelled(self.index, self.matches, self.reviewed, objects, self.known, counts, self.min_score)
        location = f"{self.run.folder}/{REPORT_FILE}"
        write_report(self.config, labelled, facts, location)
        return location
