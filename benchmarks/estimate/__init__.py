"""A model of a training step's time on a card, launch by launch. Nothing here is a measurement.

Computed: the launches, their shapes, bytes and order (`trace.py`); each kernel's registers (`machine_code.py`) and
its executed instructions and memory accesses (`profile.py`).
Modelled: every microsecond (`kernel_time.py`, `product_time.py`, `step_time.py`), from the rates in `cards.py`.
"""
