"""What the simulator can write down about each operation that it runs, for the model of a step's time."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Launch:
    source: str
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    arguments: tuple[bytes, ...]


@dataclass(frozen=True)
class Product:
    """In cuBLAS's own terms: `count` times C (m x n) = A (m x k) B (k x n), column-major."""

    m: int
    n: int
    k: int
    count: int = 1
    b_is_transposed: bool = False
    pitches: tuple[int, int] = (0, 0)
    strides: tuple[int, int] = (0, 0)
    """These two are of A and B, in values."""
    c_itemsize: int = 2


@dataclass(frozen=True)
class Copy:
    size: int
    within_card: bool


class Region(NamedTuple):
    """An operand in device memory."""

    start: int
    size: int
    """Its distinct bytes."""
    writes: bool
    content: bytes | None
    """Of small ones only, which may hold addresses or steer branches."""


@dataclass(frozen=True)
class Record:
    name: str
    detail: Launch | Product | Copy
    regions: list[Region]
    gpu: int
    stream: object
    tick: int
    """Its number on that stream."""
    after: dict
    """For each stream, the last tick that it is known to follow."""

    @property
    def crosses(self) -> bool:
        """Whether it is a copy from one card to another."""
        return isinstance(self.detail, Copy) and not self.detail.within_card and len(self.regions) == 2
