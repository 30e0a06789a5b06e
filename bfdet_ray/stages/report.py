"""The report, which reads every other stage."""

from __future__ import annotations

from dataclasses import asdict
from importlib.resources import files

from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import RUN_FILE
from bfdet_ray.stages.labelling import REPORT_FILE
from bfdet_ray.stages.results import MODEL_FILE, ResultStages

TRAININGS = {"model": "Training", "base": "Base training"}


class Stages(ResultStages):
    def write_report(self, only_if_stale: bool = False) -> str:
        """Drawing it opens hundreds of photos, which `only_if_stale` spares a rerun."""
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
        shown = [self.config.model_dump(mode="json"), asdict(facts), {name: each.key for name, each in done.items()}]
        state, key = f"{self.run.folder}/{RUN_FILE}", storage.fingerprint(shown, _page_code())
        drawn = storage.read_json(state).get("report")
        if not (only_if_stale and storage.exists(location) and drawn == [key, storage.stamps(location)]):
            write_report(self.config, labelled, facts, location)
            storage.write_json(state, {"report": [key, storage.stamps(location)]})
        return location


def _page_code() -> dict[str, str]:
    """The stamps of the files that draw the page, so that an upgrade redraws it."""
    stamps = storage.stamps(str(files("bfdet_ray.reporting")))
    return {name: stamp for name, stamp in stamps.items() if "__pycache__" not in name}
