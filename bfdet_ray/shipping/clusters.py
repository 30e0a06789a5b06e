"""Which cluster a command would use."""

from __future__ import annotations

import os


def is_shared(address: str | None) -> bool:
    """Whether it joins a running cluster, which outlives it and may span machines."""
    return (address or os.environ.get("RAY_ADDRESS", "local")) != "local"
