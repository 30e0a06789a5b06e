"""`report.html`: one offline file, whose size does not grow with the dataset."""

from __future__ import annotations

import base64
import hashlib
import shlex
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from bfdet_ray.config import Config
from bfdet_ray.data.names import without
from bfdet_ray.reporting import charts
from bfdet_ray.reporting.gallery import Labelled, build_gallery
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.storage import Row

SCRIPTS = ("common.js", "review.js", "names.js", "photos.js", "filters.js")
MOST_LINES = 2000


@dataclass(frozen=True)
class Facts:
    """From the stages' summaries. What a run has not reached is empty."""

    gates: list[Row]
    seconds: dict[str, float] = field(default_factory=dict)
    losses: dict[str, list[Row]] = field(default_factory=dict)
    """Each training's history, by its title."""
    metrics: Row | None = None
    base_scores: Row | None = None
    merged: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)


def write_report(config: Config, labelled: Labelled, facts: Facts, location: str) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bfdet_ray", "reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"number": "{:,}".format, "duration": _duration}
    script = "\n".join((files("bfdet_ray.reporting") / name).read_text("utf-8") for name in SCRIPTS)
    metrics = facts.metrics if facts.metrics and facts.metrics["images"] else None
    held_out = labelled.index.summary["held_out"]
    page = environment.get_template("page.html").render(
        facts=facts,
        labelled=labelled,
        provenance=config.provenance,
        new_names=without(labelled.counts, labelled.known),
        gallery=build_gallery(labelled, config.seed),
        groups=metrics and charts.group_scores(metrics, facts.base_scores),
        classes=metrics and charts.class_scores(metrics, facts.base_scores, labelled.known, held_out),
        curves={title: charts.loss_curves(history) for title, history in facts.losses.items() if history},
        notes=labelled.reviewed.summary.get("review", {}).get("notes", []),
        settings=shlex.quote(f"{config.output}/config.yaml"),
        most_lines=MOST_LINES,
        version=storage.FORMAT_VERSION,
        script=script,
        # The page's policy lets only this script run, whatever a name holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    storage.write_bytes(location, page.encode(errors="replace"))


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
