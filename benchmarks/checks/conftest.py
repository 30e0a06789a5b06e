"""Whole runs that take minutes each, and so are left out of `make test`. `make long-test` runs them."""

from importlib.util import find_spec

from tests.conftest import annotations, cluster, photos, tiny_clips  # noqa: F401

collect_ignore = [] if find_spec("detectron2") else ["test_lvis_job.py"]
