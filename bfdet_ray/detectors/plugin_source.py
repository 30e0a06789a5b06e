"""A plug-in's source, found and checked without running it. Importing it would bring torch, which takes seconds."""

from __future__ import annotations

import ast
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from bfdet_ray.errors import BFDetError, one_line


def plugin_source(kind: str) -> bytes:
    """The file that defines the class in `module:Class`."""
    module, _, name = kind.partition(":")
    if not (file := _find_file(module)):
        raise BFDetError(
            f"the detector {kind} needs a Python file {module.replace('.', '/')}.py: "
            "put its folder in PYTHONPATH, or install it, on every node"
        )
    source = file.read_bytes()
    try:
        classes = [node.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)]
    except (SyntaxError, ValueError) as error:
        raise BFDetError(f"{file} is not valid Python: {one_line(error)}") from None
    # A class that is only imported here could be edited without changing this file, which the stages are keyed by.
    if name not in classes:
        raise BFDetError(f"{file} defines no class {name}" + f", only {', '.join(classes)}" * bool(classes))
    return source


def _find_file(module: str) -> Path | None:
    """A part at a time, since `find_spec` would import the packages above it."""
    top, *parts = module.split(".")
    spec = find_spec(top) if top != "__main__" else None  # On a worker, that is Ray's own program.
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
