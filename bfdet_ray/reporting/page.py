"""`report.html`: one offline file, whose size does not grow with the dataset."""

from __future__ import annotations

import base64
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jinja2

from bfdet_ray.config import Config
from bfdet_ray.data.images import UnreadableImage, load_photo
from bfdet_ray.labelling.export import cut
from bfdet_ray.reporting.drawing import colour
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from bfdet_ray.runtime.storage import Row

MOST_PHOTOS = 120
MOST_SHARDS = 200
THUMBNAIL = 520


def write_report(config: Config, index: Stage, matches: Stage, facts: Row, location: str) -> None:
    """`facts` are the stages' summaries."""
    chosen = _choose_photos(index, matches, list(facts["labels"]["counts"]), config.label.min_score)
    with ThreadPoolExecutor(4) as threads:
        photos = list(threads.map(partial(_with_thumbnail, index.summary["images"]), chosen))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bfdet_ray", "reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["colour"] = colour
    page = environment.get_template("page.html").render(
        facts, config=config, photos=photos, total=sum(matches.summary["shard_sizes"]), version=storage.FORMAT_VERSION
    )
    storage.write_bytes(location, page.encode(errors="replace"))


def _choose_photos(index: Stage, matches: Stage, names: list[str], min_score: float) -> list[Row]:
    """A photo for each name, commonest first, then further photos. They are taken in order, not picked by score."""
    shards = len(matches.summary["shard_sizes"])
    photos = []
    for shard in range(0, shards, -(-shards // MOST_SHARDS)):
        records = index.by_image(shard, ["file_name", "width", "height", "boxes"])
        photos += [records[row["image_id"]] | {"labels": cut(row["labels"], min_score)} for row in matches.rows(shard)]
    first: dict[str, int] = {}
    for position, photo in enumerate(photos):
        for label in photo["labels"]:
            first.setdefault(label["name"], position)
    rest = sorted(range(len(photos)), key=lambda position: not photos[position]["labels"])
    order = dict.fromkeys([*(first[name] for name in names if name in first), *rest])
    return [photos[position] for position in list(order)[:MOST_PHOTOS]]


def _with_thumbnail(folder: str, photo: Row) -> Row:
    try:
        image = load_photo(f"{folder}/{photo['file_name']}").image
    except UnreadableImage:
        return photo | {"thumbnail": ""}
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    content = io.BytesIO()
    image.save(content, "JPEG", quality=75, comment="")
    return photo | {"thumbnail": base64.b64encode(content.getvalue()).decode()}
