"""The arithmetic. `interface.py` lists the operations, and `cpu/` and `cuda/` implement them."""
