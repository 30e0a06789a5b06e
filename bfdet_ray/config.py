"""Typed settings, from a YAML file and `key=value` overrides. Each is documented here, once."""

from __future__ import annotations

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from bfdet_ray.data.names import name_key, split_names
from bfdet_ray.errors import BFDetError, describe, one_line

MAX_NAMES = 25_000
NULLS = ("null", "Null", "NULL", "~")
DEFAULT_MIN_SCORE = 0.2


def absolute(location: str) -> str:
    """Workers do not share the driver's working directory, and two spellings of a path are one input."""
    if re.search(r"://(?:[^/]*|[^/:]*:[^@]*)@", location):
        raise BFDetError("a location must hold no credentials; give them in the environment")
    return location.rstrip("/") if "://" in location else os.path.realpath(os.path.expanduser(location))  # noqa: PTH111


def _model_source(name: str) -> str:
    return absolute(name) if name.startswith(("/", ".", "~")) or "://" in name or os.path.isdir(name) else name  # noqa: PTH112


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://HOST:PORT/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no credentials or query; put the key in BFDET_LLM_API_KEY")
    return url


Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(absolute)]
ModelSource = Annotated[Text, AfterValidator(_model_source)]
Names = Annotated[list[str], BeforeValidator(split_names), Field(max_length=MAX_NAMES)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, validate_default=True
    )


class DataConfig(Section):
    images: Location
    """The folder of photos, searched recursively."""
    annotations: Location | None = None
    """A COCO file with boxes of the known classes. Only the images that it lists are used."""
    val_images: Location | None = None
    """The validation photos; `data.images` if unset."""
    val_annotations: Location | None = None
    """The COCO file that `evaluate` scores on."""
    novel: Names = []
    """Classes that are scored apart. Their boxes and names never reach labelling or training."""
    known: Names | None = None
    """The known names when there are no annotated boxes; a built-in list of everyday names if unset."""
    max_unreadable: Share = 0.1
    """The share of images that may be skipped as unreadable before the run stops. One is always allowed."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.known == []:
            raise ValueError("known is empty; leave it unset for the built-in names")
        if self.val_images and not self.val_annotations:
            raise ValueError("val_images needs val_annotations")
        if both := {name_key(name) for name in self.known or []} & {name_key(name) for name in self.novel}:
            raise ValueError(f"{', '.join(sorted(both))} cannot be both known and novel")
        return self


class DetectorConfig(Section):
    kind: Literal["owl"] = "owl"
    """The detector family."""
    host: Literal["base"] = "base"
    """The open-vocabulary method around it."""
    weights: ModelSource = "google/owlvit-base-patch32"
    """An OWL-ViT or OWLv2 checkpoint: a Hugging Face name, or a folder such as another run's `model/`."""
    proposals: Count = 128
    """Boxes kept for each image, before any name is tried."""
    batch_size: Count | None = None
    """Images in one forward pass outside training; 32 on a GPU and 1 on a CPU if unset."""


class VlmConfig(Section):
    model: ModelSource = "timm/vit_base_patch32_clip_224.openai"
    """An open_clip model: a Hugging Face name or a folder."""


class LlmConfig(Section):
    model: ModelSource = "HuggingFaceTB/SmolLM2-360M-Instruct"
    """The chat model to deploy, or to ask for at `llm.url`."""
    url: Annotated[str, AfterValidator(_endpoint)] | None = None
    """An OpenAI-compatible endpoint that is already running. Its key is read from `BFDET_LLM_API_KEY`."""
    engine: Literal["transformers"] = "transformers"
    """What runs a deployed model."""
    temperature: Annotated[float, Field(gt=0, le=2)] = 0.8
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Tokens are drawn from the likeliest ones that make up this share. The rest spell junk."""
    max_tokens: Count = 48
    """The longest answer. One that is cut off is discarded."""
    concurrency: Count = 64
    """Requests in flight at once."""

    @property
    def sampling(self) -> list[float]:
        return [self.temperature, self.top_p, self.max_tokens]


class LabelConfig(Section):
    vocabulary: Names | None = None
    """Names to look for (guided mode). Unset means discover them."""
    discover: bool | None = None
    """Whether the LLM is asked for names; if unset, only when there is no `label.vocabulary`."""
    scenes: Names = []
    """Scenes to consider besides the LLM's, for specialist photographs."""
    pool: Literal["dataset", "region"] = "dataset"
    """Where a box's candidate names come from: all the photos, or only the regions that hold it (the paper)."""
    matcher: Literal["detector", "clip"] = "detector"
    """Whose vectors match boxes to names: the detector's own, or CLIP's of each crop (the paper)."""
    min_score: Share = Field(default_factory=lambda given: 0.17 if given.get("vocabulary") else DEFAULT_MIN_SCORE)
    """The cut for the labels written out and trained on: 0.2, or 0.17 for given names. 0 writes every candidate."""
    gamma: Annotated[float, Field(ge=1)] = 2.0
    """How much a known object's box grows into its region (Eq. 4)."""
    theta: Share = 0.6
    """The probability above which a box is a known, context object (Eq. 5)."""
    alpha: Share = 0.6
    """The scene gate (Eq. 8)."""
    beta: Share = 0.5
    """The object gate (Eq. 9)."""
    omega: Share = 0.6
    """The matching gate (Eq. 12)."""
    n_bg: Count = 5
    """Scenes asked for in one answer."""
    n_fr: Count = 5
    """Objects asked for in one answer."""
    n_q: Annotated[int, Field(ge=1, le=16)] = 3
    """Answers sampled for each prompt."""
    scale: Positive = 100.0
    """What cosines are multiplied by in Eq. 8, 9 and 11; 1 is the literal reading."""
    centred: bool = True
    """Whether Eq. 8 and 9 subtract a neutral sentence's cosine; false is the literal reading."""
    rivals: bool = True
    """Whether known names and background words compete in Eq. 11; false is the literal reading."""
    max_regions: Count = 3
    """Regions for each image: the whole image, then its largest known objects of distinct classes."""
    max_context: Count = 1
    """Known names in one prompt."""
    max_scenes: Count | None = None
    """Scenes kept for each region, of those that pass alpha. If unset: 2, or more in a folder of 20 photos or fewer."""
    max_prompts: Count | None = None
    """Object prompts, for the commonest scenes. If unset: 4 sqrt(photos) and at least 48, or all for `pool=region`."""
    min_name_score: Share | None = None
    """A discovered name needs a box with this score. If unset: from 0.27 for one photo to 0.35 for 320 or more."""
    merge_ratio: Positive = 0.7
    """A discovered name merges into a commoner one that earns this share of its score on its own boxes."""

    @property
    def discovers(self) -> bool:
        return self.vocabulary is None if self.discover is None else self.discover

    @model_validator(mode="after")
    def _has_names(self) -> Self:
        if self.vocabulary == []:
            raise ValueError("vocabulary is empty; leave it unset to discover names")
        if not self.vocabulary and not self.discovers:
            raise ValueError("discover=false needs a vocabulary")
        return self


class TrainConfig(Section):
    steps: Annotated[int, Field(ge=0)] | None = None
    """Optimiser steps; `train.epochs` decides if unset. 0 keeps the base detector."""
    epochs: Positive = 6
    """Passes over the photos, when `train.steps` is unset."""
    workers: Count = 1
    """Ray Train workers. Each takes a GPU if there are any, and there are never more than GPUs."""
    batch_size: Count = 8
    """Images in a step, over all workers."""
    scope: Literal["heads", "all"] = "heads"
    """What trains: the heads on cached features, or the image tower too. The text tower stays frozen."""
    rate: Positive = 1e-4
    """AdamW's peak learning rate for the heads. It warms up over a tenth of the steps, then follows a cosine."""
    backbone_rate: Positive = 2e-6
    """The same for the image tower, with `train.scope=all`."""
    bfdet_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of L_BFDet (Eq. 15) and of every other loss on pseudo-labels. 0 is the control, which sees none."""
    tau: Positive = 0.02
    """The temperature of L_BFDet (Eq. 14)."""
    augment: Literal["none", "flip", "jitter"] = "none"
    """`flip` mirrors half the samples; `jitter` also crops and pads at random, so its features are never cached."""
    checkpoint_every: Count = 500
    """Steps between checkpoints."""
    cache_gb: Annotated[float, Field(ge=0)] = 20.0
    """Space in the run folder for one backbone's features of one image set; 0 turns the cache off."""

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.workers > self.batch_size:
            raise ValueError(f"{self.workers} workers need a batch_size of {self.workers} or more")
        return self


class ClusterConfig(Section):
    address: Text | None = None
    """A running Ray cluster. If unset: `RAY_ADDRESS`, which a Ray job has, or else a private local cluster."""
    gpus: Annotated[int, Field(ge=0)] | None = None
    """GPUs to use; all that the cluster has at the start if unset."""


class Config(Section):
    output: Location = "runs/latest"
    """The run folder."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds everything random, the LLM's sampling included."""
    precision: Literal["mixed", "float32"] = "mixed"
    """`mixed` runs the image towers in bfloat16 on GPUs and CPUs that have it, and in float32 elsewhere."""
    data: DataConfig
    detector: DetectorConfig = DetectorConfig()
    vlm: VlmConfig = VlmConfig()
    llm: LlmConfig = LlmConfig()
    label: LabelConfig = LabelConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def provenance(self) -> dict[str, str]:
        """What every result records about how it was made."""
        return {"track": "pretrained", "mode": "guided" if self.label.vocabulary else "discover"}


def checked_names(names: Iterable[str] | str) -> list[str]:
    """Class names that were given outside the settings, under the same rules."""
    try:
        checked = TypeAdapter(Names).validate_python(names if isinstance(names, str) else list(names))
    except ValidationError as error:
        raise BFDetError(f"bad classes: {describe(error)}") from None
    if not checked:
        raise BFDetError("the list of classes is empty")
    return checked


def settings(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from settings(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_config(file: str | Path | None = None, overrides: Iterable[str] = ()) -> Config:
    """Settings from `file`, then from `key=value` overrides. Paths are relative to the working directory."""
    given = list(_flatten(_parse(_read(file), str(file)) or {}, str(file))) if file else []
    if repeated := [key for key, count in Counter(key for key, _ in given).items() if count > 1]:
        raise BFDetError(f"{file}: {repeated[0]} is given twice")
    values = dict(given)
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise BFDetError(f"'{override}' is not a setting: write key=value, after the YAML file if there is one")
        values[key] = _parse(text, key) if text.startswith("[") else text
    valid = dict(settings())
    nested: dict[str, Any] = {"data": {}}
    for key, value in values.items():
        if key not in valid:
            nearest = difflib.get_close_matches(key, valid, n=1)
            raise BFDetError(f"unknown setting {key}" + (f"; did you mean {nearest[0]}?" if nearest else ""))
        section, _, name = key.rpartition(".")
        if value not in NULLS:
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise BFDetError(f"bad setting: {describe(error)}") from None


def _read(file: str | Path) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        raise BFDetError(f"cannot read the settings file {file}: {error.strerror}") from None


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text for pydantic to type, so that a class named `no` or `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in mapping if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is given twice")
        return mapping


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise BFDetError(f"{source} is not valid YAML: {one_line(error)}") from None


def _flatten(tree: Any, source: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict):
        raise BFDetError(f"{source} must hold `key: value` settings")
    for key, value in tree.items():
        if isinstance(value, dict) and not prefix:
            yield from _flatten(value, source, f"{key}.")
        elif value not in ("", *NULLS):  # Such a key keeps its default.
            yield prefix + key, value
