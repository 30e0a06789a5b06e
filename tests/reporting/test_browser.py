"""The report in headless Chromium."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import bfdet_ray
from bfdet_ray.labelling.tables import OBJECTS
from bfdet_ray.runtime import storage
from bfdet_ray.runtime.run import Stage
from tests.reporting.stored import HEIGHT, WIDTH, label, report, store

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")

MARKUP, FORMULA = '</script><img src=x onerror="alert(1)">', "=1+1"
ODD_FILE = "<script>café #1.png"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """It fails the test on a request for anything but the report, and on anything in the console."""
    problems = []
    with browser.new_context(offline=True) as context:
        opened = context.new_page()
        opened.set_default_timeout(20_000)
        opened.on("console", lambda message: problems.append(message.text))
        opened.on("pageerror", problems.append)
        opened.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))
        yield opened
    assert problems == []


def make_photos(folder, *names):
    (folder / "photos").mkdir()
    for name in names:
        Image.new("RGB", (WIDTH, HEIGHT), "teal").save(folder / "photos" / name)


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_inner_texts()


def card(page, name):
    return page.locator(".name-card").filter(has=page.get_by_role("button", name=name, exact=True))


def rename(page, name, target, action):
    card(page, name).get_by_text("Rename or merge").click()
    page.fill("#new-name", target)
    assert page.inner_text("#confirm-rename") == action
    page.press("#new-name", "Enter")


def save(page, file):
    page.click("#open-review")
    with page.expect_download() as download:
        page.click("#save-review")
    download.value.save_as(file)


def test_it_shows_the_evidence_filters_and_keeps_text_as_text(page, tmp_path):
    why = {"file_name": ODD_FILE, "region": [0, 0, 200, 300], "context": [MARKUP], "scene": FORMULA}
    why |= {"scene_score": 0.7, "object_score": 0.6}
    found = {"name_from": "this region", "suggestion": why | {"name": MARKUP}}
    marked = label(MARKUP, (100, 75, 300, 150), 0.9, rivals=[{"name": FORMULA, "score": 0.25}], **found)
    photos = [
        (ODD_FILE, [marked, label("cat", (0, 0, 50, 50), 0.3)]),
        ("b.png", [label("cat", (0, 0, 50, 50), 0.5), label("catfish", (9, 9, 99, 99), 0.4)]),
        ("gone.png", []),
    ]
    make_photos(tmp_path, ODD_FILE, "b.png")
    suggested = [{"image_id": 1, "suggestions": [why | {"name": name} for name in (MARKUP, "<b>lamp")]}]
    storage.write_rows(storage.shard_path(f"{tmp_path}/objects", 0), suggested, OBJECTS)
    scores = {"images": 2, "novel_ap50": 40, "known_ap50": None, "ap50": 40, "trained_on_validation": False}
    written = report(
        tmp_path,
        *store(tmp_path, photos, {ODD_FILE: [(MARKUP, (0, 0, 100, 150))]}),
        objects=Stage("objects", f"{tmp_path}/objects", {"suggestions": {}}),
        metrics=scores | {"class_ap50": {"cat": 50, MARKUP: 30}},
        base_scores=scores | {"class_ap50": {"cat": 45, MARKUP: 32}},
        losses={"Training": [{"step": 1, "total": 2.0}, {"step": 2, "total": 1.0}]},
        seconds={"regions": 600.0},
        merged={MARKUP: FORMULA},
        skipped=[f"{MARKUP}: damaged"],
    )
    page.goto(Path(written).as_uri())

    assert texts(page, ".name-card h3") == ["cat\n2", f"{MARKUP}\n1", "catfish\n1"]
    photo = page.locator(".photo", has_text=ODD_FILE)
    chain = [f"{MARKUP}", f"{FORMULA} 0.70", f"{MARKUP} 0.60, <b>lamp", f"{MARKUP}\n0.75\n{FORMULA}\n0.25"]
    assert texts(photo, ".chain li > div")[1:] == chain
    frame, box = (photo.locator(each).bounding_box() for each in (".frame", ".box.chosen"))
    drawn = (box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"])
    assert [each * WIDTH / frame["width"] for each in drawn] == pytest.approx([100, 75, 200, 75], abs=1)
    assert texts(page, "#class-scores [data-name=cat] td")[:5] == ["cat", "novel", "45.0", "50.0", "+5.0"]
    assert "1,500" in page.inner_text("#gates") and "10.0 min" in page.inner_text("#times")
    assert "2 → 1" in page.inner_text("#training")
    assert page.locator(".lines li").all_text_contents() == [f"{MARKUP} → {FORMULA}", f"{MARKUP}: damaged"]
    assert page.locator("script").count() == 2 and page.locator("[onerror]").count() == 0
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")

    page.fill("#name-filter", " CAT")
    assert texts(page, ".title") == ["cat", "catfish"] and texts(page, "#class-scores td:first-child") == ["cat"]
    page.fill("#score-filter", "40")
    assert texts(page, ".name-card h3") == ["cat\n1", "catfish\n1"]
    assert texts(page, ".chip") == ["cat 0.50", "catfish 0.40"]
    page.get_by_role("button", name="cat", exact=True).click()
    assert texts(page, ".chip") == ["cat 0.50"]

    page.fill("#name-filter", "")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_saved_review_changes_the_labels_and_a_second_adds_to_it(page, tmp_path):
    make_photos(tmp_path, ODD_FILE)
    names = ["tire", "wheel", "food", "plane", "__proto__", FORMULA]
    boxes = [("tire", 0), ("wheel", 2), ("tire", 50), ("tire", 100), ("food", 150), ("plane", 200)]
    boxes += [("__proto__", 250), (FORMULA, 300)]
    dataset = {
        "images": [{"id": 1, "file_name": ODD_FILE}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": names.index(name), "bbox": [x, 9, 40, 40], "score": 0.9 - n / 10}
            for n, (name, x) in enumerate(boxes)
        ],
    }
    (tmp_path / "given.json").write_text(json.dumps(dataset))
    settings = [f"output={tmp_path}/run", f"data.images={tmp_path}/photos", f"train.labels={tmp_path}/given.json"]
    reviewed = [*settings, f"label.review={tmp_path}/review.json"]

    def written():
        labels = json.loads((tmp_path / "run/labels/coco.json").read_text())
        named = {each["id"]: each["name"] for each in labels["categories"]}
        return [(named[each["category_id"]], each["bbox"][0]) for each in labels["annotations"]]

    page.goto(Path(bfdet_ray.report(bfdet_ray.load_config(None, settings)).report).as_uri())
    card(page, "food").get_by_text("Reject").click()
    card(page, FORMULA).get_by_text("Reject").click()
    card(page, FORMULA).get_by_text("Undo").click()
    page.get_by_role("button", name="tire 0.70").click()
    page.get_by_text("Reject this label").click()
    rename(page, "tire", "Wheel ", "Merge")
    rename(page, "wheel", "rim", "Rename")
    rename(page, "__proto__", MARKUP, "Rename")
    save(page, tmp_path / "review.json")

    # In a process of its own, to see what it imports.
    program = "import sys, bfdet_ray as b; b.report(b.load_config(None, sys.argv[1:])); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program, *reviewed], capture_output=True, text=True, check=True)
    assert not {"torch", "ray"} & set(done.stdout.split()) and "review:" not in done.stderr
    assert written() == [("rim", 0), ("rim", 100), ("plane", 200), (MARKUP, 250), (FORMULA, 300)]

    page.reload()
    assert page.inner_text("#decision-count") == "5" and "tire → rim" in page.inner_text(".chain")
    page.get_by_text("Reject this label").click()
    rename(page, "rim", "hub", "Rename")
    rename(page, "plane", "Person", "Merge")
    page.click("#open-review")
    page.locator("#decisions li", has_text="food").get_by_text("Undo").click()
    page.keyboard.press("Escape")
    save(page, tmp_path / "review.json")
    bfdet_ray.label(bfdet_ray.load_config(None, reviewed))
    assert written() == [("hub", 100), ("food", 150), ("person", 200), (MARKUP, 250), (FORMULA, 300)]
