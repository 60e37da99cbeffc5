"""The shapes of feature maps, and the square windows that slide over them."""

from typing import NamedTuple


class Shape(NamedTuple):
    """The shape of one image's feature maps. A dense layer's maps are 1 x 1."""

    height: int
    width: int
    channels: int

    @property
    def units(self) -> int:
        return self.height * self.width * self.channels

    def __str__(self) -> str:
        return str(self.channels) if self.units == self.channels else "x".join(map(str, self))


class Window(NamedTuple):
    """A convolution's or a pooling layer's window. The first window starts `top` and `left` pixels outside the map.

    Padding at the bottom and right needs no field: it is however far the last window overhangs.
    """

    size: int
    stride: int
    top: int
    left: int
    out_height: int
    out_width: int

    @property
    def positions(self) -> int:
        return self.out_height * self.out_width

    def span(self, count: int) -> int:
        """Returns the number of pixels that a line of `count` windows covers, including padding."""
        return (count - 1) * self.stride + self.size


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
