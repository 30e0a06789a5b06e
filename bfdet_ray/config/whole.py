"""All the settings, with the defaults and the rules that span sections."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from bfdet_ray.config.data import DataConfig
from bfdet_ray.config.detector import DetectorConfig
from bfdet_ray.config.fields import Location, Section, Text, joined
from bfdet_ray.config.kinds import find_kind
from bfdet_ray.config.labelling import LabelConfig, LlmConfig, VlmConfig
from bfdet_ray.config.training import Schedule, TrainConfig
from bfdet_ray.evaluation.choice import Evaluator

DEFAULT_OUTPUT = "runs/latest"
HOST_INPUTS = {"detic": ("captions", "image_labels"), "vldet": ("captions",), "baron": ("captions",)}
HOST_INPUTS |= {"vild": ("teacher_vectors",)}


def _given(section: Any) -> dict[str, Any]:
    """The values that were set in a section, or in its mapping."""
    values = section.model_dump(exclude_unset=True) if isinstance(section, Section) else dict(section or {})
    return {key: value for key, value in values.items() if value is not None}


class ClusterConfig(Section):
    address: Text | None = None
    """A running Ray cluster. If unset: `RAY_ADDRESS`, which a Ray job has, or else a private local cluster."""
    gpus: Annotated[int, Field(ge=0)] | None = None
    """GPUs to use. If unset: all that the cluster has or its autoscaler can add, less the LLM's."""


class Config(Section):
    output: Location = DEFAULT_OUTPUT
    """The run folder."""
    stages: Location | None = None
    """Where intermediate results are kept, the base detector among them; `stages/` in the run folder if unset.
    A relative path starts from the run folder. Runs that share it do their common work once."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds everything random, the LLM's sampling included."""
    precision: Literal["mixed", "float32"] = "mixed"
    """`mixed` runs the networks in bfloat16 on GPUs and CPUs that have it, and in float32 elsewhere. On an x86 CPU
    without it, OWL-ViT B/32's frozen tower runs in 8-bit integers."""
    evaluator: Evaluator = "fast"
    """`reference` is pycocotools, or lvis for an LVIS file. The numbers are the same."""
    data: DataConfig
    detector: DetectorConfig = DetectorConfig()
    vlm: VlmConfig = VlmConfig()
    llm: LlmConfig = LlmConfig()
    label: LabelConfig = LabelConfig()
    base: Schedule = Schedule()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="before")
    @classmethod
    def _by_kind(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        sections = find_kind(str(_given(given.get("detector")).get("kind", "owl"))).sections
        return given | {name: defaults | _given(given.get(name)) for name, defaults in sections.items()}

    @model_validator(mode="before")
    @classmethod
    def _beside_output(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given.get("stages"):
            return given
        return given | {"stages": joined(str(given.get("output", DEFAULT_OUTPUT)), str(given["stages"]))}

    @model_validator(mode="after")
    def _has_its_inputs(self) -> Self:
        host, taken = self.detector.host, HOST_INPUTS.get(self.detector.host, ())
        given = [key for key in ("captions", "image_labels", "teacher_vectors") if getattr(self.data, key)]
        if unused := [key for key in given if key not in taken]:
            raise ValueError(f"the host {host} has no use for data.{unused[0]}")
        if host in ("detic", "vldet") and not given:
            raise ValueError(f"the host {host} needs {' or '.join(f'data.{key}' for key in taken)}")
        if self.detector.is_strict and not self.data.annotations:
            raise ValueError(f"{self.detector.kind} needs data.annotations; only owl works without boxes")
        if not self.detector.is_strict and self.base != Schedule():
            raise ValueError("base.* does not apply to kind owl")
        if not self.detector.on_detectron and any(each.image_size or each.compile for each in (self.base, self.train)):
            raise ValueError(f"a schedule's image_size and compile do not apply to kind {self.detector.kind}")
        if self.train.labels and self.label.rounds:
            raise ValueError("label.rounds makes its own labels, so it does not go with train.labels")
        if self.detector.kind == "frozen_clip" and self.train.scope == "all":
            raise ValueError("frozen_clip trains its heads alone; clip_c4 is the kind that trains CLIP's ResNet")
        return self

    @property
    def model_sources(self) -> dict[str, str]:
        """Each model that is set, by its key."""
        sources = {
            f"detector.{key}": getattr(self.detector, key)
            for key in ("weights", "proposer", "clip", "backbone_weights")
        }
        sources |= {
            "vlm.model": self.vlm.model,
            "vlm.dense": self.vlm.dense,
            "llm.model": not self.llm.url and self.llm.model,
        }
        return {key: source for key, source in sources.items() if source}

    @property
    def provenance(self) -> dict[str, str]:
        """What every result records about how it was made. Labels from elsewhere may know the novel classes."""
        kind = "captions" if self.data.captions else "image_labels"
        weak = {"weak_data": kind} if getattr(self.data, kind) else {}
        if self.train.labels:
            return {"track": "pretrained", "mode": "imported", **weak}
        if self.label.review:  # Even a rejection brings in what a person knows of the novel classes.
            return {"track": "pretrained", "mode": "reviewed", **weak}
        mode = "guided" if self.label.vocabulary else "discover"
        return {"track": self.detector.traits.track, "mode": mode, **weak}
