"""Settings of the labeller and of the two models that it consults."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from bfdet_ray.config.fields import Count, Endpoint, Location, ModelSource, Names, Positive, Section, Share

CLIP_VIT, CLIP_RESNET = "timm/vit_base_patch32_clip_224.openai", "timm/resnet50_clip.openai"
CPU_LLM, GPU_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-8B"
Engine = Literal["transformers", "vllm"]


class Effort(NamedTuple):
    """What a preset spends."""

    hurried: bool  # Whether the backbone cuts corners, if it can.
    mirror: bool
    crops: int
    crop_sizes: tuple[float, ...]  # Beside the box.
    second_round: bool


PRESETS = {
    "fast": Effort(True, False, 0, (), False),
    "balanced": Effort(False, False, 4, (1.0,), False),
    "best": Effort(False, True, 8, (1.0, 1.5), True),
}


def is_qwen3(model: str) -> bool:
    return "qwen3" in model.lower()


class VlmConfig(Section):
    model: ModelSource = CLIP_VIT
    """The open_clip model that looks at regions and crops: a Hugging Face name or a folder."""
    dense: ModelSource = CLIP_RESNET
    """The ResNet CLIP that gives every box a vector in one pass, with `label.matcher=clip`. `frozen_clip` uses its
    own."""


class LlmConfig(Section):
    model: ModelSource = CPU_LLM
    """The chat model to deploy, or to ask for at `llm.url`."""
    url: Endpoint | None = None
    """An OpenAI-compatible endpoint that is already running. Its key is read from `BFDET_LLM_API_KEY`."""
    engine: Engine = Field(default_factory=lambda given: "vllm" if is_qwen3(given.get("model", "")) else "transformers")
    """What runs a deployed model: `vllm` for Qwen3, which needs a GPU, and otherwise `transformers`."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.8
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Tokens are drawn from the likeliest ones that make up this share. The rest spell junk."""
    max_tokens: Count = 48
    """The longest answer. One that is cut off is discarded."""
    concurrency: Count = 64
    """Requests in flight at once."""
    timeout: Positive = 900.0
    """Seconds to wait for one answer, the wait for a lost replica's successor included."""
    retries: Annotated[int, Field(ge=0)] = 8
    """How often a request that failed, timed out or was refused is sent again."""

    @property
    def sampling(self) -> list[float]:
        return [self.temperature, self.top_p, self.max_tokens]


class LabelConfig(Section):
    vocabulary: Names | None = None
    """Names to look for (guided mode). Unset means discover them."""
    discover: bool | None = None
    """Whether the LLM is asked for names; if unset, only when there is no `label.vocabulary`."""
    preset: Literal["fast", "balanced", "best"] = "balanced"
    """Time against label quality."""
    crops: Annotated[int, Field(ge=0)] | None = None
    """The most boxes in a photo that `vlm.model` looks at, with `label.matcher=clip`. By preset: 0, 4 or 8."""
    second_round: bool | None = None
    """Whether confident new labels become context for more prompts. If unset, only with `best`."""
    rounds: Annotated[int, Field(ge=0, le=10)] = 0
    """Self-training: how often a detector is trained on the labels and then labels the photos again."""
    scenes: Names = []
    """Scenes to consider besides the LLM's, for specialist photographs."""
    pool: Literal["dataset", "region"] = "dataset"
    """Where a box's candidate names come from: all the photos, or only the regions that hold it (the paper)."""
    matcher: Literal["detector", "clip"] = "detector"
    """Whose vectors match boxes to names: the detector's own, or CLIP's (the paper, and the strict track's default)."""
    min_score: Share | None = None
    """The cut for the labels written out and trained on. 0 writes every candidate. If unset, it is calibrated on the
    annotated classes."""
    review: Location | None = None
    """A reviewer's decisions, as the report saves them. Applying them runs no model."""
    gamma: Annotated[float, Field(ge=1)] = 2.0
    """How much a known object's box grows into its region (Eq. 4)."""
    theta: Share = 0.6
    """The probability above which a box is a known, context object (Eq. 5)."""
    alpha: Share = 0.6
    """The scene gate (Eq. 8)."""
    beta: Share = 0.5
    """The object gate (Eq. 9)."""
    omega: Share = 0.6
    """The matching gate (Eq. 12). On the strict track, where the probability is part of the score, 0.3 if unset."""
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
    scene_choice: Literal["masked", "unmasked", "wrong", "none"] = "masked"
    """For ablations: choose a region's scene without Eq. 7's mask, take its least likely one, or do without."""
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
    part_share: Share = 0.9
    """A discovered name is a part, and is dropped, if more than this share of its score is inside larger objects."""
    scene_prior: Annotated[float, Field(ge=0)] = 1.0
    """What is added to a name's logit in Eq. 11 where the photo's own scenes suggested it."""

    @property
    def effort(self) -> Effort:
        """The preset, with the settings that overrule it."""
        preset = PRESETS[self.preset]
        if self.crops is not None:
            preset = preset._replace(crops=self.crops, crop_sizes=preset.crop_sizes or PRESETS["balanced"].crop_sizes)
        return preset if self.second_round is None else preset._replace(second_round=self.second_round)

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
