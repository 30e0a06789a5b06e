"""Settings that say what to read."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from bfdet_ray.config.fields import Location, Names, Section, Share, joined
from bfdet_ray.data.names import name_key

BELOW_ROOT = (
    *("images", "annotations", "val_images", "val_annotations"),
    *("captions", "image_labels", "weak_images", "caption_nouns", "teacher_vectors"),
)


class DataConfig(Section):
    root: Location | None = None
    """The folder that this section's relative paths start from; the working directory if unset."""
    images: Location
    """The folder of photos, searched recursively."""
    annotations: Location | None = None
    """Boxes of the known classes: a COCO or LVIS file, or a YOLO or Pascal VOC folder. Only its photos are used."""
    val_images: Location | None = None
    """The validation photos; `data.images` if unset."""
    val_annotations: Location | None = None
    """What `evaluate` scores on, in any form that `data.annotations` takes."""
    val_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of annotated photos that is held out for validation when no validation set is given; 0 for none."""
    novel: Names = []
    """Classes that are scored apart. Their boxes and names never reach labelling or training, though a host's
    captions or image labels may name them."""
    hold_out_rare: bool = False
    """Whether the classes that an LVIS file marks as rare are novel too."""
    ignored: Names = []
    """Classes that are neither trained on nor scored."""
    skip_empty: bool = False
    """Whether photos that are left without a box are left out. An LVIS validation file always keeps them."""
    known: Names | None = None
    """The known names when there are no annotated boxes; a built-in list of everyday names if unset."""
    captions: Location | None = None
    """A COCO captions file, for `detic`, `vldet` and `baron`."""
    image_labels: Location | None = None
    """A COCO file whose images have `pos_category_ids`, for `detic`."""
    weak_images: Location | None = None
    """The photos of `data.captions` or `data.image_labels`; `data.images` if unset."""
    caption_nouns: Location | None = None
    """The nouns to look for in captions, one on each line. If unset, they are derived from the captions."""
    teacher_vectors: Location | None = None
    """A Parquet file of boxes and their CLIP vectors, for `vild`. If unset, they are derived from the base detector."""
    max_unreadable: Share = 0.1
    """The share of images that may be skipped as unreadable before the run stops. One is always allowed."""

    @model_validator(mode="before")
    @classmethod
    def _from_root(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not given.get("root"):
            return given
        return given | {key: joined(str(given["root"]), str(given[key])) for key in BELOW_ROOT if given.get(key)}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.known == []:
            raise ValueError("known is empty; leave it unset for the built-in names")
        for key, needed in {
            "val_images": ["val_annotations"],
            "hold_out_rare": ["annotations"],
            "skip_empty": ["annotations"],
            "caption_nouns": ["captions"],
            "weak_images": ["captions", "image_labels"],
        }.items():
            if getattr(self, key) and not any(getattr(self, other) for other in needed):
                raise ValueError(f"{key} needs {' or '.join(needed)}")
        if self.captions and self.image_labels:
            raise ValueError("set captions or image_labels, not both")
        for role in ("known", "ignored"):
            if both := {name_key(name) for name in getattr(self, role) or []} & {name_key(name) for name in self.novel}:
                raise ValueError(f"{', '.join(sorted(both))} cannot be both {role} and novel")
        return self
