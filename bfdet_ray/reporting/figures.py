"""The ablations, drawn as the paper's Figures 4 and 6."""

from __future__ import annotations

import io

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bfdet_ray.runtime.storage import Row

COLOURS = {"novel": "#d9730d", "known": "#5b6b7b", "all": "#2563a8"}
PANELS = {
    "Components (Figure 4a)": ("no scene reasoning", "no object reasoning", "literal equations", "full"),
    "The scene (Figure 4b)": ("wrong scene", "no mask", "full"),
}


def draw_ablations(rows: list[Row], sweeps: list[str]) -> bytes:
    """An SVG file. Each point is a variant's AP50 less the control's, which comes first in `rows`."""
    figure, by_name = Figure(figsize=(10, 7), layout="constrained"), {row["name"]: row for row in rows}
    upper, lower = figure.subplots(2, 2, sharey=True)
    for axes, (title, names) in zip(upper, PANELS.items(), strict=True):
        _draw(
            axes, title, {name.replace(" ", "\n", 1): by_name[name] for name in names if name in by_name}, joined=False
        )
    for axes, key in zip(lower, sweeps, strict=True):
        swept = sorted((row for row in rows[1:] if set(row["settings"]) <= {key}), key=lambda row: row[key])
        _draw(axes, f"{key} (Figure 6)", {f"{row[key]:g}": row for row in swept}, joined=True)
    upper[0].legend(frameon=False, ncols=len(COLOURS))
    control = ", ".join(f"{group} {each['value']:.1f}" for group, each in rows[0]["ap50"].items())
    figure.supylabel("AP50 less the control's, with paired 95% intervals")
    figure.suptitle(f"The control's AP50: {control}")
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return content.getvalue()


def _draw(axes: Axes, title: str, variants: dict[str, Row], joined: bool) -> None:
    for shift, (group, colour) in enumerate(COLOURS.items(), -1):
        gains = {
            place: row["gain"][group] for place, row in enumerate(variants.values()) if group in row.get("gain", {})
        }
        places = [place + 0.12 * shift for place in gains]
        value, low, high = ([gain[part] for gain in gains.values()] for part in ("value", "low", "high"))
        axes.vlines(places, low, high, colors=colour)
        axes.plot(places, value, "o-" if joined else "o", color=colour, label=group)
    ticks = [f"{name}\n{row['labels'] or 'no'} labels" for name, row in variants.items()]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set(title=title, xlim=(-0.5, len(ticks) - 0.5))
    axes.axhline(0, color="black", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
