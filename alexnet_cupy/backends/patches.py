"""How a convolution's input is laid out so that the convolution becomes a matrix product.

A *strip* is the `size` pixels that one output row sees at one x, with all their channels. A patch is `size`
neighbouring strips. Plain im2col writes every patch out, so it copies the input size^2 times:

    plain      | s0 s1 s2 | s1 s2 s3 | s2 s3 s4 |        one run of strips per output pixel
    row-wise   | s0 s1 s2 s3 s4 |                        one run per output row

Row-wise im2col copies it only `size` times. Its patches overlap in memory, which a strided-batched product
can express: one matrix for each x of the output, each starting `stride` strips after the last.
"""

from dataclasses import dataclass
from math import gcd

from alexnet_cupy.models.geometry import Shape, Window, round_up

ALIGNMENT = 8
"""Tensor cores need every matrix row aligned to 16 bytes, which is eight 16-bit values."""


@dataclass(frozen=True)
class PatchLayout:
    input: Shape
    window: Window
    groups: int
    row_wise: bool

    @property
    def group_channels(self) -> int:
        return self.input.channels // self.groups

    @property
    def strip_values(self) -> int:
        return self.window.size * self.group_channels

    @property
    def strip(self) -> int:
        """A strip's length with the zeros that align the next patch. In conv1, 33 values take 34."""
        return round_up(self.strip_values, ALIGNMENT // gcd(self.window.stride, ALIGNMENT))

    @property
    def patch_values(self) -> int:
        return self.window.size * self.strip

    @property
    def patch(self) -> int:
        """A patch's aligned length. It may reach into the next strip, where the weights are held at zero."""
        return round_up(self.patch_values, ALIGNMENT)

    @property
    def patch_step(self) -> int:
        """The distance from one patch to the next in an output row."""
        return self.window.stride * self.strip if self.row_wise else self.patch

    @property
    def runs(self) -> int:
        return 1 if self.row_wise else self.window.out_width

    @property
    def run_strips(self) -> int:
        return self.window.span(self.window.out_width if self.row_wise else 1)

    @property
    def run(self) -> int:
        return round_up(self.run_strips * self.strip, ALIGNMENT)

    def shape(self, images: int) -> tuple[int, int, int, int, int]:
        return self.groups, images, self.window.out_height, self.runs, self.run
