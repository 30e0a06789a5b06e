"""The pages against the code: their commands, settings, names, paths and links. No command is run."""

import ast
import re
import shlex
import subprocess
import sys
from itertools import pairwise, product
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from pydantic import TypeAdapter

import bfdet_ray
from bfdet_ray.cli_options import parser
from bfdet_ray.config import load_config, settings

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
FIELDS = dict(settings())
SECTIONS = "|".join({key.partition(".")[0] for key in FIELDS if "." in key})
FOLDERS = "benchmarks|bfdet_ray|cluster|configs|docs|examples|jobs|tests"
FLAG = r"(?<![\w-])--[a-z][a-z-]*"

each_page = pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)


def tokens(page, *kinds):
    blocks = MarkdownIt("js-default").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ())) if token.type in kinds]


def shell_lines(page):
    """Of its code blocks, each joined with its continuations and without its comment."""
    text = "\n".join(block.content for block in tokens(page, "fence") if block.info in ("", "sh", "bash"))
    return [re.sub(r"\s+#.*", "", line) for line in re.sub(r"\\\n|\n +(?=\[)", " ", text).splitlines()]


def code(page):
    return [*shell_lines(page), *(span.content for span in tokens(page, "code_inline"))]


def found(pattern, texts):
    return [match for text in texts for match in re.findall(pattern, text)]


def bfdet_arguments(lines):
    """What follows `bfdet`, alone or in a Ray job. The scripts in jobs/ take what `bfdet run` does."""
    return found(r"(?:^|-- |&& )bfdet (.+)", [re.sub(r"python jobs/\w+\.py(?= )", "bfdet run", each) for each in lines])


def anchors(page):
    blocks = tokens(page, "heading_open", "inline")
    titles = [title.content for opening, title in pairwise(blocks) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_every_command_parses_and_its_settings_load(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in bfdet_arguments(shell_lines(page)):
        if re.search(r" \[[-A-Za-z]", line):  # A synopsis, which the next test covers.
            continue
        given = getattr(parser().parse_args(shlex.split(line)), "settings", None)
        if given and given[0].startswith("configs/"):
            load_config(given[0], given[1:])
        elif given and "=" in given[0]:
            load_config(None, given)
        elif given:  # The reader's own file.
            load_config(None, ["data.images=photos", *given[1:]])


@each_page
def test_every_command_and_option_that_is_named_exists(page, capsys):
    for line in bfdet_arguments(code(page)):
        words = re.match(r"(serve [a-z|]+|[a-z|]*)", line)[1].split()
        for command in product(*(word.split("|") for word in words)):
            with pytest.raises(SystemExit) as stop:
                parser().parse_args([*command, "--help"])
            assert stop.value.code == 0, line
            assert set(re.findall(FLAG, line)) <= set(re.findall(FLAG, capsys.readouterr().out)), line


@each_page
def test_every_setting_exists_and_takes_its_value(page):
    for key, value in found(rf"""(?<![\w./-])((?:{SECTIONS})\.\w+)(?:=("[^"]*"|\S+))?""", code(page)):
        if key.endswith((".json", ".onnx", ".py", ".yaml")):
            continue
        assert key in FIELDS
        if value not in ("", "null") and not re.search(r"[A-Z]{3}|\.txt$|\.\.\.", value):  # Not placeholders or files.
            TypeAdapter(FIELDS[key].rebuild_annotation()).validate_python(value.strip('"'))


@each_page
def test_every_file_of_the_project_that_is_named_exists(page):
    paths = found(rf"(?<![\w./-])(?:(?:{FOLDERS})/[a-z_0-9/.*]*(?![\w/])|(?:\w+/)+\w+\.py)", code(page))
    assert [path for path in paths if not any([*ROOT.glob(path), *(ROOT / "bfdet_ray").glob(path)])] == []
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert set(found(r"^make ([\w-]+)", code(page))) <= set(targets)


@each_page
def test_every_benchmark_has_the_options_that_it_is_given(page):
    for name, arguments in found(r"python (?:-m )?benchmarks[./](\w+)(.*)", code(page)):
        script = ROOT / f"benchmarks/{name}.py"
        source = (script if script.exists() else ROOT / f"benchmarks/{name}/__main__.py").read_text()
        assert [flag for flag in re.findall(FLAG, arguments) if flag not in source] == [], name


@each_page
def test_its_python_parses_and_uses_names_that_the_package_has(page):
    programs = [block.content for block in tokens(page, "fence") if block.info == "python"]
    for program in programs:
        ast.parse(program)
    names = found(r"(?<!from )(?<!import )\bbfdet_ray\.(\w+)\b(?!\.)", [*programs, *code(page)])
    assert [name for name in names if not hasattr(bfdet_ray, name)] == []


@each_page
def test_every_relative_link_resolves(page):
    links = [token.attrGet("href") or token.attrGet("src") for token in tokens(page, "link_open", "image")]
    for link in [each for each in links if "://" not in each]:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_settings_page_is_up_to_date():
    made = subprocess.check_output([sys.executable, DOCS / "make_settings.py"], text=True)
    assert made == (DOCS / "settings.md").read_text()


def test_every_default_model_has_its_licence_listed():
    sources = [file.read_text() for file in (ROOT / "bfdet_ray/config").glob("*.py")]
    models = set(found(r'"(\w+/[\w.]*[-\d][\w.-]*)"', sources))
    assert FIELDS["llm.model"].default in models and models <= set(code(DOCS / "licences.md"))
