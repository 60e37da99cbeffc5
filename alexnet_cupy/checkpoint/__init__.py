"""The weights file, and what it keeps of a run."""
