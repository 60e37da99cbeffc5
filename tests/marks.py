"""What `make test` leaves out, to stay under a quarter of an hour."""

import os

import pytest

further = pytest.mark.skipif(
    not os.environ.get("ALL_TESTS"), reason="a further case of a slow test: run `make test-all`"
)
