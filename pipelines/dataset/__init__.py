"""The prepared set: writing it from a source (`prepare.py`), and reading it (`split.py`)."""
