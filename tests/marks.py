"""What `make test` leaves out, to stay under a quarter of an hour, and what only some systems can run."""

import os
import sys

import pytest

further = pytest.mark.skipif(
    not os.environ.get("ALL_TESTS"), reason="a further case of a slow test: run `make test-all`"
)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals, links, limits or file names")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="run `make test-windows`")
