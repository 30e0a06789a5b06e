"""A second round of reasoning: confident new labels join the known objects as context."""

from __future__ import annotations

from bfdet_ray.config import LabelConfig
from bfdet_ray.data.names import without
from bfdet_ray.labelling.export import cut
from bfdet_ray.labelling.tables import CONTEXTS
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row


def add_contexts(label: LabelConfig, regions: Stage, matches: Stage, known: list[str], folder: str) -> Row:
    """The first round's regions, then the whole photo again with each of its best new names. No photo is opened."""
    new: set[str] = set()
    for shard in range(len(regions.summary["shard_sizes"])):
        rows, found = regions.rows(shard, CONTEXTS.names), matches.by_image(shard, ["labels"])
        for row in rows:
            names = dict.fromkeys(
                each["name"] for each in cut(found[row["image_id"]]["labels"], matches.summary["cut"])
            )
            best = without(names, known)[: label.max_regions - 1]
            photo = row["regions"][0]  # Its mask would hide the very object that is now the context.
            row["regions"] += [photo | {"context": [name], "masked": photo["whole"]} for name in best]
            new.update(best)
        storage.write_rows(storage.shard_path(folder, shard), rows, CONTEXTS)
    added = [[name] for name in sorted(new)]
    return regions.summary | {"contexts": regions.summary["contexts"] + added, "added": added}
