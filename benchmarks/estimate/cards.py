"""The model's constants. Times are in microseconds, and rates per microsecond.

The H100's product constants are fitted to cuBLAS timings that NVIDIA publishes in ai-dynamo/aiconfigurator.
Its kernel constants, and everything about the T4, are assumptions.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Card:
    architecture: int
    precision: str
    count: int
    """Two hold a column each."""
    multiprocessors: int
    mhz: float
    resident_warps: int
    shared_bytes: int
    """These two are per multiprocessor."""
    dram_rate: float
    l2_rate: float
    l2_bytes: float
    """What survives from one launch to the next."""
    miss_cycles: int
    launch_time: float
    """A kernel's gap, ramp and tail inside a graph."""
    pipe_share: float
    """Of its busiest pipe's peak, what a kernel can reach."""
    link_rate: float

    tensor_flops: float
    product_l2_rate: float
    product_launch_time: float
    product_read_rate: float
    product_write_rate: float
    tile_time: float
    """Per 128x128 of output: what the main loop does not hide."""
    product_sharpness: float
    """See `soft_maximum`."""

    memory_bytes: int
    has_peer_access: bool = True

    @property
    def is_turing(self) -> bool:
        return self.architecture < 80

    def hopeful(self) -> "Card":
        return self._pushed(-1)

    def gloomy(self) -> "Card":
        return self._pushed(1)

    def _pushed(self, direction: int) -> "Card":
        """Every assumption at one end of its range at once. Less is known of the T4."""
        doubt = 2 if self.is_turing else 1

        def slower(down: float, up: float | None = None) -> float:
            return 1 / (1 + down) if direction > 0 else 1 + (down if up is None else up)

        return replace(
            self,
            mhz=self.mhz * slower(0.08 * doubt**1.5),
            dram_rate=self.dram_rate * slower(0.08),
            l2_rate=self.l2_rate * slower(0.25),
            launch_time=self.launch_time / slower(0.5),
            pipe_share=self.pipe_share * slower(0.11),
            link_rate=self.link_rate * slower(0.5),
            tensor_flops=self.tensor_flops * slower(0.15 * doubt, 0.06 * doubt**2),
            product_l2_rate=self.product_l2_rate * slower(0.25, 0.1),
            product_launch_time=self.product_launch_time / slower(0.3),
            product_read_rate=self.product_read_rate * slower(0.15, 0.03),
            product_write_rate=self.product_write_rate * slower(0.15, 0.03),
        )


CARDS = {
    "h100": Card(
        architecture=90,
        precision="bf16",
        count=1,
        multiprocessors=132,
        mhz=1830,
        resident_warps=64,
        shared_bytes=228 << 10,
        dram_rate=2.75e6,
        l2_rate=5.5e6,
        l2_bytes=25e6,
        miss_cycles=600,
        launch_time=2.0,
        pipe_share=0.9,
        link_rate=25e3,
        tensor_flops=845e6,
        product_l2_rate=9e6,
        product_launch_time=2.66,
        product_read_rate=2.65e6,
        product_write_rate=2.46e6,
        tile_time=0.94,
        product_sharpness=7.9,
        memory_bytes=81_559 << 20,
    ),
    # A T4 throttles at 70 W, far below its 1,590 MHz and 65 TFLOP/s.
    "t4": Card(
        architecture=75,
        precision="fp16",
        count=2,
        multiprocessors=40,
        mhz=1200,
        resident_warps=32,
        shared_bytes=64 << 10,
        dram_rate=240e3,
        l2_rate=1.0e6,
        l2_bytes=3e6,
        miss_cycles=450,
        launch_time=3.0,
        pipe_share=0.9,
        link_rate=8e3,
        tensor_flops=36e6,
        product_l2_rate=1.0e6,
        product_launch_time=5.0,
        product_read_rate=250e3,
        product_write_rate=220e3,
        tile_time=1.5,
        product_sharpness=4.0,
        memory_bytes=15_360 << 20,
    ),
}


def choose_card(name: str, cards: int | None = None, link: float | None = None, peer_access: bool = True) -> Card:
    """`link` is in GB/s, each way."""
    card = replace(CARDS[name], has_peer_access=peer_access)
    return replace(card, count=cards or card.count, link_rate=1e3 * link if link else card.link_rate)
