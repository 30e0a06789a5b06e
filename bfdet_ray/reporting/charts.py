"""Loss curves and scores, laid out for the report's template."""

from __future__ import annotations

import numpy as np

from bfdet_ray.data.names import name_key
from bfdet_ray.runtime.storage import Row

# A smoothed point is the mean over this share of the run.
SMOOTHING = 0.05
GROUPS = ("novel", "known", "other")


def loss_curves(history: list[Row]) -> list[Row]:
    """A curve in a 100 x 100 box for each loss that is ever other than zero, the total first."""
    names = dict.fromkeys(name for row in history for name, loss in row.items() if loss and name != "step")
    curves = []
    for name in sorted(names, key=lambda name: name != "total"):
        steps, losses = np.array([(row["step"], row[name]) for row in history if name in row]).T
        window = np.ones(max(1, round(SMOOTHING * len(losses))))
        smooth = np.convolve(losses, window, "same") / np.convolve(np.ones(len(losses)), window, "same")
        # One spike would flatten the rest.
        low, high = float(losses.min(initial=0)), float(smooth.max(initial=np.quantile(losses, 0.98)))
        x = 100 * (steps - steps[0]) / max(1, int(steps[-1] - steps[0]))
        raw, mean = (_path(x, 100 - 100 * (each - low) / (high - low or 1)) for each in (losses, smooth))
        ends = {"first": smooth[0], "last": smooth[-1], "low": low, "high": high}
        curves.append({"name": name, "raw": raw, "mean": mean, "steps": [int(steps[0]), int(steps[-1])], **ends})
    return curves


def _path(xs: np.ndarray, ys: np.ndarray) -> str:
    """It ends on a line of no length, so that a run of one step is a dot."""
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)) + "h0"


def compare(name: str, trained: float | None, base: float | None) -> Row:
    change = None if trained is None or base is None else trained - base
    return {"name": name, "trained": trained, "base": base, "change": change}


def group_scores(metrics: Row, base: Row | None) -> list[Row]:
    keys = {"Novel classes": "novel_ap50", "Known classes": "known_ap50", "All classes": "ap50"}
    return [compare(name, metrics[key], base[key] if base else None) for name, key in keys.items()]


def class_scores(metrics: Row, base: Row | None, known: list[str], held_out: list[str]) -> list[Row]:
    """Novel classes first, and within a group the largest gain first."""
    groups = dict.fromkeys(map(name_key, known), "known") | dict.fromkeys(map(name_key, held_out), "novel")
    rows = [
        compare(name, score, base["class_ap50"].get(name) if base else None)
        | {"group": groups.get(name_key(name), "other" if held_out else "novel")}
        for name, score in metrics["class_ap50"].items()
    ]
    return sorted(rows, key=lambda row: (GROUPS.index(row["group"]), -(row["change"] or 0), -row["trained"]))
