"""A model running on its devices. Start reading at `step.py`."""
