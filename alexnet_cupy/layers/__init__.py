"""The layers, each with its forward pass and its hand-written backward pass, for any backend."""
