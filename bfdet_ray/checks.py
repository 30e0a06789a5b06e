"""Settings that are valid alone but wrong for this data, and telling the user what the checks found."""

from __future__ import annotations

import difflib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

from bfdet_ray.config import Config
from bfdet_ray.config.data import BELOW_ROOT
from bfdet_ray.data.names import FILE_SUFFIXES, name_key, singular
from bfdet_ray.data.problems import Findings, first_few
from bfdet_ray.errors import BFDetError
from bfdet_ray.evaluation.choice import check_evaluator
from bfdet_ray.runtime import console, storage
from bfdet_ray.runtime.hub import pin
from bfdet_ray.runtime.model_folder import CARD
from bfdet_ray.runtime.run import Run
from bfdet_ray.runtime.storage import Row

MISSPELT = 0.8
# Looking for the nearest name stops here, so that two long lists are checked in seconds.
MOST_COMPARISONS = 500_000
MOST_WORDS = 10
PROBLEMS_FILE = "logs/problems.txt"


def check_locations(config: Config) -> None:
    """A run must not replace its own input, lose its output, or find late that a model is missing."""
    _check_present(config)
    for key, source, folder in (
        ("detector.weights", config.detector.weights, "model"),
        ("train.labels", config.train.labels, "labels"),
        ("data.annotations", config.data.annotations, "labels"),
        ("data.val_annotations", config.data.val_annotations, "labels"),
    ):
        if source and f"{os.path.realpath(source)}/".startswith(f"{os.path.realpath(f'{config.output}/{folder}')}/"):
            raise BFDetError(f"{key} is in this run's own {folder}/, which it would overwrite: set another output")
    if "/runtime_resources/working_dir_files/" in config.output:
        raise BFDetError("output is in the job's temporary working directory, which Ray deletes: give a whole path")
    if (weights := config.detector.weights) and _is_run_folder(weights):
        raise BFDetError(f"detector.weights={weights} is a run folder: give {weights}/model")
    for key, source in config.model_sources.items():
        if source.startswith("/"):
            pin(source)
            if key.startswith("vlm.") and not storage.exists(f"{source}/open_clip_config.json"):
                raise BFDetError(f"{key}={source} is not an open_clip model")


def _is_run_folder(source: str) -> bool:
    """It holds weights, so it would pass for a model until a worker opened it."""
    is_stored = source.startswith("/") or "://" in source
    return is_stored and storage.exists(f"{source}/model/{CARD}")


def _check_present(config: Config) -> None:
    """Name every missing input at once."""
    data = config.data
    inputs = {f"data.{key}": getattr(data, key) for key in BELOW_ROOT} | {"train.labels": config.train.labels}
    missing = {key: place for key, place in inputs.items() if place and not storage.exists(place)}
    if not missing:
        return
    message = "; ".join(f"{key}: {place} does not exist" for key, place in missing.items())
    for dataset in ("lvis", "coco"):
        if data.root and any(f"{place}/".startswith(f"{data.root}/{dataset}/") for place in missing.values()):
            raise BFDetError(f"{message}. `bfdet fetch {dataset} --root {data.root}` downloads the official files")
    raise BFDetError(message)


def vocabulary_findings(config: Config) -> Findings:
    """Names that no text encoder can work with."""
    findings, data = Findings(), config.data
    lists = {"label.vocabulary": config.label.vocabulary, "data.known": data.known, "data.novel": data.novel}
    for key, name in ((key, name) for key, names in lists.items() for name in names or []):
        if name.lower().endswith(FILE_SUFFIXES):
            findings.errors.append(f"{key} has '{name}', which looks like a file: give names, or one .txt file of them")
        elif all(unicodedata.category(letter)[0] in "PZC" for letter in name):
            findings.errors.append(f"{key} has '{name}', which holds no word")
        elif len(name_key(name).split()) > MOST_WORDS:
            findings.warnings.append(f"{key} has '{name}': is a comma missing? OWL reads only about {MOST_WORDS} words")
    return findings


def class_problems(config: Config, known: list[str], train: Row, val: Row | None) -> list[str]:
    """`train` and `val` are the checks' summaries."""
    data, detector = config.data, config.detector
    problems = []
    if not known:
        problems.append("data.novel holds every built-in known name; give data.known")
    if val and not val["annotated"]:
        problems.append(f"{data.val_annotations or data.annotations} has no boxes to score against")
    if val or train["checked"]["split"]:
        try:
            check_evaluator(config.evaluator, (val or train)["lvis"])
        except BFDetError as error:
            problems.append(str(error))
    if detector.is_strict and not train["annotated"]:
        problems.append(f"{data.annotations} has no boxes of a known class for {detector.kind} to learn")
    elif detector.masks and not train["segmented"]:
        problems.append(f"{data.annotations} has no segmentations to learn masks from: set detector.masks=false")
    if data.known and train["annotated"]:
        problems.append("set data.known or data.annotations, not both: the annotated boxes give the known names")
    listed = {*train["listed"], *(val["listed"] if val else [])}
    unlisted = sorted({name_key(name) for name in data.ignored} - listed)
    problems += [f"data.ignored has '{name}', which no annotation file lists" for name in unlisted]
    return problems + list(_novel_problems({name_key(name) for name in data.novel}, known, listed, bool(val)))


def _novel_problems(novel: set[str], known: list[str], listed: set[str], scored: bool) -> Iterator[str]:
    """A misspelt novel class would be trained on, or left out of the novel score, and nothing would show it."""
    by_start = defaultdict(list)
    for other in map(name_key, known):
        by_start[other[:3]].append(other)
    comparisons = 0
    for name in sorted(novel):
        # The tests on letters spare most runs the import of inflect.
        alike = (other for other in by_start[name[:3]] if "s" in name[-1] + other[-1])
        if same := next((other for other in alike if singular(name) == singular(other)), None):
            yield f"data.novel has '{name}', but '{same}' is a known class; did you mean '{same}'?"
        elif name not in listed:
            comparisons += len(listed)
            near = comparisons < MOST_COMPARISONS and difflib.get_close_matches(name, listed - novel, 1, MISSPELT)
            if near:
                yield f"data.novel has '{name}', which no annotation file lists; did you mean '{near[0]}'?"
            elif scored:
                yield f"data.novel has '{name}', which no annotation file lists, so it cannot be scored"


def id_conflicts(config: Config, train: Row, val: Row) -> list[str]:
    """What is written out has the training file's ids, so the validation file must not mean other classes by them."""
    data, trained = config.data, dict(train["checked"]["class_ids"])
    return [
        f"category id {number} is '{trained[number]}' in {data.annotations}, but '{name}' in {data.val_annotations}: "
        "export both with one list of classes"
        for number, name in val["checked"]["class_ids"]
        if trained.get(number, name) != name
    ]


def split_notice(config: Config, train: Row) -> str | None:
    """What stands in for a validation set that was not given."""
    data, checked, photos = config.data, train["checked"], sum(train["shard_sizes"])
    if not data.annotations or not data.val_share:
        return None
    if not checked["split"]:
        return "there is no data.val_annotations, and too few annotated photos to hold any out, so nothing is scored"
    unscored = f". None of them has {first_few(checked['unscored'])}" if checked["unscored"] else ""
    return (
        f"there is no data.val_annotations, so {checked['split']:,} of {photos:,} photos are held out for validation "
        f"(seed {config.seed}; data.val_share=0 trains on all){unscored}"
    )


def report_findings(run: Run, findings: Findings) -> None:
    """Print the findings, and stop if any is an error. A list that is too long for a terminal goes to a file."""
    kinds = {"warning:": findings.warnings, "skipped": findings.skipped, "error:": findings.errors}
    if len(findings.errors) == 1:  # The exception says it.
        kinds["error:"] = []
    file = f"{run.folder}/{PROBLEMS_FILE}"
    if any(len(lines) > console.MOST_LISTED for lines in kinds.values()):
        run.claim_folder()
        everything = (f"{kind} {line}\n" for kind, lines in kinds.items() for line in lines)
        storage.write_bytes(file, "".join(everything).encode(errors="replace"))
    for kind, lines in kinds.items():
        console.say_first(kind, lines, f"more, which {file} lists")
    findings.stop_on_errors()
