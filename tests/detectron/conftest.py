from functools import partial

import pytest

from tests.detectron.small import small_config, write_inputs


@pytest.fixture(scope="session")
def inputs(annotations, tmp_path_factory):
    return write_inputs(annotations, tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def small(inputs, photos, tiny_clips):
    """`small(kind, host, *overrides)` gives the settings."""
    return partial(small_config, inputs, photos, tiny_clips)
