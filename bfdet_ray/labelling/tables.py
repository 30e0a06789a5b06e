"""The Parquet tables that labelling stages hand on. All but `POOL` have one row for each readable photo."""

from __future__ import annotations

import pyarrow as pa

from bfdet_ray.runtime.storage import Row

BOX = pa.list_(pa.float32())
FLOATS = pa.list_(pa.float32())
NAMES = pa.list_(pa.string())
VECTORS = pa.binary()  # Little-endian float16, one vector after another.
SCORED = pa.list_(pa.struct({"name": pa.string(), "score": pa.float32()}))

REGIONS = pa.schema(
    {
        "image_id": pa.int64(),
        "boxes": pa.list_(BOX),
        "vectors": VECTORS,
        "scale": FLOATS,
        "bias": FLOATS,
        "objectness": FLOATS,
        # The probability of each proposal's best known class (Eq. 6).
        "known_probabilities": FLOATS,
        # Whether each proposal was found in the photo's mirror image.
        "mirrored": pa.list_(pa.bool_()),
        # With `label.matcher=clip`: each proposal's vector from one pass, those of the few crops, and which crop
        # shows each proposal, or -1.
        "dense_vectors": VECTORS,
        "crop_vectors": VECTORS,
        "crop_rows": pa.list_(pa.int32()),
        "regions": pa.list_(pa.struct({"box": BOX, "context": NAMES, "masked": VECTORS, "whole": VECTORS})),
    }
)
CONTEXTS = pa.schema([REGIONS.field(name) for name in ("image_id", "regions")])
SCENES = pa.schema({"image_id": pa.int64(), "scenes": pa.list_(SCORED)})

# A name that passed both gates in one region.
SUGGESTION = pa.struct(
    {
        "name": pa.string(),
        "file_name": pa.string(),
        "region": BOX,
        "context": NAMES,
        "scene": pa.string(),
        "scene_score": pa.float32(),
        "object_score": pa.float32(),
    }
)
OBJECTS = pa.schema({"image_id": pa.int64(), "suggestions": pa.list_(SUGGESTION)})

POOL = pa.schema({"name": pa.string(), "role": pa.string(), "vector": VECTORS})

EVIDENCE = pa.struct(
    {"name_from": pa.string(), "suggestion": SUGGESTION, "probability": pa.float32(), "rivals": SCORED}
)
LABEL = pa.struct({"name": pa.string(), "box": BOX, "score": pa.float32(), "evidence": EVIDENCE})
LABELS = pa.schema({"image_id": pa.int64(), "labels": pa.list_(LABEL)})


def strength(suggestion: Row) -> tuple[float, str]:
    """Orders suggestions. The file name settles ties, so that the order in which shards finish does not."""
    return suggestion["object_score"], suggestion["file_name"]
