"""Where the arithmetic happens: `interface.py` says what a backend does, `cpu/` and `cuda/` do it."""
