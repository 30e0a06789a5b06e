"""Runs `MODULE:FUNCTION` with JSON arguments, and writes its spans and its result to a file."""

import json
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.speed.spans import SPANS

program, arguments, report = sys.argv[1:]
module, function = program.split(":")
value = getattr(import_module(f"benchmarks.speed.programs.{module}"), function)(**json.loads(arguments))
Path(report).write_text(json.dumps({"spans": SPANS, "value": value}))
