"""Contact sheets of 100 random labels whose names a COCO scorer cannot judge, to be checked by eye.

python benchmarks/review_sheet.py RUN_FOLDER OUTPUT_FOLDER [SEED]
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from bfdet_ray import load_config
from bfdet_ray.data.images import load_photo

# Other words for the novel classes, which the scorer does count.
SCORED = {"plane", "sofa", "mug", "coffee cup", "coffee mug", "cattle", "kitten", "puppy"}
TILE, COLUMNS, ROWS, SHEETS = 280, 5, 5, 4


def tile(photo: Image.Image, box: list[float], caption: str) -> Image.Image:
    x, y, width, height = box
    side = max(1.5 * max(width, height), 110)
    left, top, zoom = x + (width - side) / 2, y + (height - side) / 2, TILE / side
    image = photo.crop((left, top, left + side, top + side)).resize((TILE, TILE), Image.Resampling.LANCZOS)
    pen = ImageDraw.Draw(image)
    pen.rectangle([zoom * edge for edge in (x - left, y - top, x + width - left, y + height - top)], None, "lime", 2)
    pen.rectangle((0, 0, TILE, 22), "black")
    pen.text((3, 1), caption, "white", ImageFont.load_default(18))
    return image


def main(run: Path, output: Path, seed: int) -> None:
    data, dataset = load_config(run / "config.yaml").data, json.loads((run / "labels/coco.json").read_bytes())
    names = {each["id"]: each["name"] for each in dataset["categories"]}
    files = {each["id"]: each["file_name"] for each in dataset["images"]}
    scored = {*SCORED, *data.novel}
    others = [each for each in dataset["annotations"] if "score" in each and names[each["category_id"]] not in scored]
    sheets = [Image.new("RGB", (COLUMNS * TILE, ROWS * TILE)) for _ in range(SHEETS)]
    for number, label in enumerate(random.Random(seed).sample(others, SHEETS * ROWS * COLUMNS)):
        photo = load_photo(f"{data.images}/{files[label['image_id']]}")
        box = [edge * zoom for edge, zoom in zip(label["bbox"], photo.zoom, strict=True)]
        caption = f"{number + 1} {names[label['category_id']]} {label['score']:.2f}"
        sheet, place = divmod(number, ROWS * COLUMNS)
        sheets[sheet].paste(tile(photo.image, box, caption), (place % COLUMNS * TILE, place // COLUMNS * TILE))
    output.mkdir(parents=True, exist_ok=True)
    for number, sheet in enumerate(sheets, 1):
        sheet.save(output / f"sheet-{number}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
