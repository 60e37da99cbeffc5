"""Pictures: the learning curves, the paper's figures, and the views into a net."""
