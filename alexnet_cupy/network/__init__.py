"""A model on its devices. Start at `step.py`."""
