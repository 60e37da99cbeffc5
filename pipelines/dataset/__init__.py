"""The prepared set. Start at `prepare.py` to see how it is written, and at `split.py` to see how it is read."""
