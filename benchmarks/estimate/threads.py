"""The registers of a few blocks' threads, each register an array with one value per thread."""

import re

import numpy as np

from alexnet_cupy.models.geometry import ceil_div
from tests.gpusim.records import Launch

WARP = 32
WORD = 0xFFFFFFFF

_REGISTER = re.compile(r"(U?[RP])(\d+)")
_CONSTANT = re.compile(r"c\[0x0\]\[(0x\w+)\]")
_NUMBER = re.compile(r"-?0x\w+")


class Threads:
    def __init__(self, launch: Launch, blocks: list[int], architecture: int) -> None:
        width, height, _ = launch.block
        self.warps_per_block = ceil_div(width * height, WARP)
        thread = np.tile(np.arange(self.warps_per_block * WARP), len(blocks))
        block = np.repeat(blocks, self.warps_per_block * WARP)
        block_z, block_y, block_x = np.unravel_index(block, launch.grid[::-1])
        self.exists = thread < width * height
        self.active = self.exists
        """Those that carry out the current instruction."""
        self.zero = np.zeros(len(thread), np.int64)
        self._constants = _constant_bank(launch, architecture)
        self._values = {
            "SR_TID.X": thread % width,
            "SR_TID.Y": thread // width,
            "SR_LANEID": thread % WARP,
            "SR_CTAID.X": block_x,
            "SR_CTAID.Y": block_y,
            "SR_CTAID.Z": block_z,
            "PT": self.zero + 1,
            "UPT": self.zero + 1,
        }

    def read(self, operand: str, word: int = 0):
        """With `word`, the higher parts of a value that spans registers. What was never written reads as zero."""
        if _NUMBER.fullmatch(operand):
            return self.zero + (int(operand, 16) >> 32 * word & WORD)
        if operand[0] == "!":
            return self.read(operand[1:]) ^ 1
        if operand[0] in "-~":  # a negation may carry into bit 32, which additions pass on
            return (self.read(operand[1:], word) ^ WORD) + (operand[0] == "-")
        if constant := _CONSTANT.fullmatch(operand):
            return self.zero + self._constants[int(constant[1], 16) // 4 + word]
        return self._values.get(register_name(operand, word) or operand, self.zero)

    def write(self, operand: str, values, word: int = 0) -> None:
        if name := register_name(operand, word):
            self._values[name] = np.where(self.active, np.asarray(values).astype(np.int64) & WORD, self.read(name))


def register_name(operand: str, word: int = 0) -> str | None:
    match = _REGISTER.fullmatch(operand)
    return match and f"{match[1]}{int(match[2]) + word}"


def by_warp(flags):
    return flags.reshape(-1, WARP).any(axis=1)


def _constant_bank(launch: Launch, architecture: int):
    """Where a kernel finds its dimensions and its arguments."""
    bank, place = bytearray(4096), 0x210 if architecture >= 90 else 0x160
    bank[:24] = np.array([*launch.block, *launch.grid], np.uint32).tobytes()
    for argument in launch.arguments:
        place += -place % len(argument)
        bank[place : place + len(argument)] = argument
        place += len(argument)
    return np.frombuffer(bank, np.uint32).astype(np.int64)
