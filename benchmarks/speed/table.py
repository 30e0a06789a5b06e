"""The table's lines, and their Markdown."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.speed.tracing import Figure

COLUMNS = "What", "Size", "Ours, s", "Baseline", "Baseline, s", "Ratio", "Goal", "Growth", "Ours, GB", "Baseline, GB"
LEGEND = """Each pair is for the small and the large size. Seconds are wall time, and growth is our time at the large \
size over that at the small one. GB is the peak PSS of all the processes, from samples. A figure with * is projected \
from the steady rate of a loop on fewer items."""
MOST_GROWTH = 11


@dataclass(frozen=True)
class Line:
    """Its `goal` is the least ratio to its baseline, or without one the most seconds.

    It is missed at any speed unless `sound`: that the rest of the goal holds, such as equal results.
    """

    what: str
    size: str
    ours: Sequence[Figure]
    goal: float | None = None
    baseline: str = ""
    theirs: Sequence[Figure] = ()
    note: str = ""
    sound: bool = True

    def cells(self) -> list[str]:
        ratios = [their.seconds / our.seconds for our, their in zip(self.ours, self.theirs, strict=False)]
        aim, growth = self.goal or 0, self.ours[-1].seconds / self.ours[0].seconds
        met = [ratio >= aim for ratio in ratios] or [our.seconds < aim for our in self.ours]
        goal = f"{self.goal}x" if ratios else f"under {self.goal} s"
        return [
            self.what,
            self.size,
            _joined(_number(each.seconds) for each in self.ours),
            self.baseline,
            _joined(_number(each.seconds) + r"\*" * each.projected for each in self.theirs),
            _joined(f"{ratio:.1f}x" + r"\*" * each.projected for ratio, each in zip(ratios, self.theirs, strict=True)),
            f"{goal}: {_joined('met' if each and self.sound else '**missed**' for each in met)}" if self.goal else "",
            (f"{growth:.1f}x" + ": **missed**" * (growth > MOST_GROWTH)) * (len(self.ours) > 1),
            *(_joined(f"{each.gigabytes:.2f}" for each in side) for side in (self.ours, self.theirs)),
        ]


def sized(sizes: Sequence[int], unit: str) -> str:
    return f"{_joined(f'{size:,}' for size in sizes)} {unit}"


def markdown(lines: Sequence[Line], failures: Sequence[str]) -> str:
    rows = [COLUMNS, ["---"] * len(COLUMNS), *(line.cells() for line in lines)]
    notes = [f"- {line.what}: {line.note}" for line in lines if line.note]
    notes += [f"- **Not measured:** {failure}." for failure in failures]
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", LEGEND, "", *notes])


def _joined(parts) -> str:
    return " / ".join(parts)


def _number(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 1 else 1 if seconds < 100 else 0}f}"
