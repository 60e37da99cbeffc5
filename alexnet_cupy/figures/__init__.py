"""Pictures: the learning curves, the paper's figures, and the views into a net."""

MAX_PHOTOS = 32
"""The most photos of the user's that one picture shows."""
BARS = 5
"""The predictions drawn for each photo."""
