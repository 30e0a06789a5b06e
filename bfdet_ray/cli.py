"""The `bfdet` command: its one-line errors, its signals and its exit status."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from pathlib import Path

from bfdet_ray.cli_options import CONFIGURED, parser
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import console


def main(arguments: Sequence[str] | None = None, default_config: Path | None = None) -> int:
    """`default_config` is for a job: the settings file to use when the arguments name none."""
    options = parser().parse_args(arguments)
    # `kill` and job schedulers end a run as Ctrl-C does, so that its cluster is stopped.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from bfdet_ray.cli_commands import perform  # After the options, so that --help does not wait for it.

        console.show(*perform(options, default_config).split("\n"))
    except (BFDetError, OSError) as error:
        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", []))
        console.say(f"bfdet: {one_line(error)}{notes}")
        return 1
    except KeyboardInterrupt:
        resumes = options.command in (*CONFIGURED, "demo")
        console.say("bfdet: interrupted" + "; the same command goes on from the last finished stage" * resumes)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
