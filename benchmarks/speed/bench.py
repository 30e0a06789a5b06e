"""What every row is given: the options, and measurements that are made once and kept."""

import json
import math
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.speed.tracing import Trace, trace

GROWTH = 10
BFDET = ("-m", "bfdet_ray")
# Seconds after which a command of the default size is taken to hang.
PATIENCE = 1200


@dataclass
class Bench:
    shared: Path
    output: Path
    base: Path | None = None
    scale: float = 1.0
    whole: bool = False
    llm: str = ""
    kinds: list[str] = field(default_factory=list)
    detectron_python: str = sys.executable
    deadline: float = math.inf
    failures: list[str] = field(default_factory=list)

    @property
    def coco_mini(self) -> Path:
        return self.shared / "data/coco-mini"

    @cached_property
    def classes(self) -> dict[str, list[str]]:
        return json.loads((self.coco_mini / "classes.json").read_bytes())

    @cached_property
    def has_bfloat16(self) -> bool:
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()

    def sizes(self, small: int) -> tuple[int, int]:
        small = max(2, round(small * self.scale))
        return small, GROWTH * small

    def looped(self, wanted: int, enough: int) -> int:
        """How many items a baseline's loop does."""
        return wanted if self.whole else min(wanted, max(2, round(enough * self.scale)))

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is noted and goes no further, since the other measurements are still worth their time."""
        try:
            yield
        except TimeoutError as error:
            self.failures.append(f"{what} ({error})")
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{what} ({str(error).partition(chr(10))[0] or type(error).__name__})")

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        file = self.output / "speed.json"
        if key not in (kept := _read(file)):
            print(f"{time.strftime('%T')} {key} ...", file=sys.stderr, flush=True)
            value = make()
            kept = _read(file) | {key: value}  # Making it may have added others.
            file.with_suffix(".new").write_text(json.dumps(kept))
            file.with_suffix(".new").replace(file)
        return kept[key]

    def python(self, key: str, *arguments: object, prepare: Callable[[], object] = tuple, status: int = 0) -> Trace:
        """`prepare` is not timed, and must undo whatever an interrupted attempt has left."""
        command = sys.executable, *arguments
        return Trace(**self.once(key, lambda: asdict(self._trace(key, command, prepare, {}, status)[0])))

    def program(
        self,
        key: str,
        name: str,
        prepare: Callable[[], object] = tuple,
        environment: dict[str, str] | None = None,
        python: str = sys.executable,
        **arguments: object,
    ) -> Trace:
        """`name` is a `module:function` in `programs`. Paths reach it as text."""

        def make() -> dict:
            report = self.output / "report.json"
            command = python, "-m", "benchmarks.speed.programs", name, json.dumps(arguments, default=str), report
            found, start = self._trace(key, command, prepare, environment or {}, 0)
            told = _read(report)
            report.unlink()
            spans = [[round(clock - start, 4) for clock in each] for each in told["spans"]]
            return asdict(found) | {"spans": spans, "value": told["value"]}

        return Trace(**self.once(key, make))

    def _trace(
        self, key: str, command: tuple, prepare: Callable[[], object], environment: dict[str, str], status: int
    ) -> tuple[Trace, float]:
        if time.monotonic() >= self.deadline:
            raise TimeoutError("no time was left")
        prepare()
        os.sync()  # Or the command would wait for what was prepared to reach the disk.
        log = self.output / "logs" / (re.sub(r"\W+", "-", key) + ".log")
        log.parent.mkdir(exist_ok=True)
        patience = math.inf if self.whole else PATIENCE * max(1, self.scale)
        return trace(list(map(str, command)), log, environment, status, min(patience, self.deadline - time.monotonic()))


def _read(file: Path) -> dict:
    return json.loads(file.read_bytes()) if file.exists() else {}
