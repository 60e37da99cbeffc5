"""Pictures: the learning curves, and the filters of Figure 3."""
