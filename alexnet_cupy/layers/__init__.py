"""The layers. Each has a forward pass and a hand-written backward pass that work on any backend."""
