"""The report, which reads every other stage."""

from __future__ import annotations

from bfdet_ray.runtime import storage
from bfdet_ray.stages.labelling import REPORT_FILE
from bfdet_ray.stages.results import MODEL_FILE, ResultStages


class Stages(ResultStages):
    def write_report(self) -> str:
        from bfdet_ray.reporting import page

        # Asked only of a run that has a model, since the inputs include the teacher's stage.
        trained = storage.exists(f"{self.run.folder}/{MODEL_FILE}") and self.run.finished(
            "model", self.model_inputs, MODEL_FILE
        )
        readers = (*self.readers, self.weak_index, self.val_index, self.predictions if trained else None)
        named = [] if self.config.train.labels else [*(self.discovery or ()), self.vocabulary]
        facts = {
            "labels": self.labels.summary,
            "metrics": self.metrics if trained else None,
            "gates": [gate for stage in (*named, self.labels) for gate in stage.summary["gates"]],
            "merged": self.vocabulary.summary["merged"] if named else {},
            "skipped": [line for stage in readers if stage for line in stage.summary["skipped"]],
        }
        location = f"{self.run.folder}/{REPORT_FILE}"
        page.write_report(self.config, self.index, self.matches, facts, location)
        return location
