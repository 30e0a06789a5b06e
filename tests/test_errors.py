import traceback

import pytest

from bfdet_ray.errors import BFDetError, last_line


class UserCodeException(Exception):
    """As Ray Data wraps whatever a worker raises."""


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        (MemoryError(), "MemoryError"),
        (AssertionError(), "AssertionError"),
        (ValueError("no boxes"), "ValueError: no boxes"),
        (BFDetError("no boxes"), "no boxes"),
    ],
)
def test_the_cause_is_found_in_a_remote_traceback(cause, line):
    wrapped = UserCodeException("UDF failed to process a data block.")
    wrapped.__cause__ = cause
    assert last_line(RuntimeError("".join(traceback.format_exception(wrapped)))) == line
