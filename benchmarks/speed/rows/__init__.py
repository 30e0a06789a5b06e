"""One file for each row of the table. Its `lines(bench)` measures what is not yet measured."""
