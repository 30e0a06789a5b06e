"""The closing summary: what was found, and where it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bfdet_ray.data.names import without

if TYPE_CHECKING:
    from bfdet_ray.pipeline import Result

MOST_NAMED = 15


def name_counts(counts: dict[str, int]) -> str:
    shown = [f"{name} {count}" for name, count in list(counts.items())[:MOST_NAMED]]
    return ", ".join(shown) + (f" and {len(counts) - len(shown)} more" if len(counts) > len(shown) else "")


def summarise(result: Result) -> str:
    new = without(result.counts, result.known)
    scores = [(group, (result.metrics or {}).get(f"{group}_ap50")) for group in ("novel", "known")]
    seen = " (on photos that it was trained on)" if (result.metrics or {}).get("trained_on_validation") else ""
    skipped = f" ({len(result.skipped)} skipped)" if result.skipped else ""
    lines = {
        "photos": f"{result.photos}{skipped}, with {len(result.known)} known classes",
        "new names": name_counts({name: result.counts[name] for name in new}),
        "known names": name_counts({name: result.counts[name] for name in without(result.counts, new)}),
        "AP50": ", ".join(f"{group} {score:.1f}" for group, score in scores if score is not None) + seen,
        "labels": result.labels and f"{result.labels} ({sum(result.counts.values())} new)",
        "model": result.model,
        "report": result.report,
    }
    return "\n".join(f"{title:<12} {text}" for title, text in lines.items() if text)
