"""What the instructions compute. Integers are exact, so that branches and addresses are the real ones.

Floating-point results are data, which steer no branch that matters, and come out as zero.
"""

import operator
import re

import numpy as np

from benchmarks.estimate.machine_code import Instruction
from benchmarks.estimate.threads import WORD, Threads

_PREDICATE = re.compile(r"!?U?P[T\d]")
_COMPARISONS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}


def _signed(values):
    return (values & WORD ^ 1 << 31) - (1 << 31)


def _as_float(bits):
    return bits.astype(np.uint32).view(np.float32)


def _as_bits(values):
    return values.astype(np.float32).view(np.uint32)


def _truth_table(table: str, a, b, c):
    result = 0 * a
    for row in range(8):
        if int(table, 16) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) & WORD
    return result


class Arithmetic:
    """One instruction. Each method in capitals is the instruction of that name."""

    def __init__(self, instruction: Instruction, threads: Threads) -> None:
        self.name = instruction.name.removeprefix("U")  # a uniform register holds one value for the whole warp
        self.modifiers, self.operands = instruction.modifiers, instruction.operands
        self.read, self.write, self.zero = threads.read, threads.write, threads.zero
        self.target, *rest = self.operands
        self.inputs = [operand for operand in rest if not _PREDICATE.fullmatch(operand)]
        self.predicates = [operand for operand in rest if _PREDICATE.fullmatch(operand)]

    def run(self) -> None:
        if hasattr(self, self.name):
            getattr(self, self.name)()
        elif self.name[0] in "FHD" or self.name == "I2FP":
            self.write(self.target, self.zero)
        else:
            raise NotImplementedError(f"the model does not know {self.name}.{self.modifiers} {self.operands}")

    def has(self, *modifiers: str) -> bool:
        return any(modifier in self.modifiers for modifier in modifiers)

    def typed(self, values):
        return values & WORD if self.has("U32") else _signed(values)

    def carry_in(self):
        return self.read(self.predicates[-1]) if self.has("X") else 0

    def MOV(self) -> None:
        for word in range(2 if self.has("64") or self.name == "CS2R" else 1):
            self.write(self.target, self.read(self.operands[1], word), word)

    S2R = S2UR = R2UR = LDC = CS2R = MOV

    def IMAD(self) -> None:
        a, b, c = map(self.read, self.inputs)
        if not self.has("WIDE", "HI"):
            self.write(self.target, a * b + c + self.carry_in())
            return
        total = self.typed(a) * self.typed(b) + c + (self.read(self.inputs[2], 1) << 32)
        if self.has("WIDE"):
            self.write(self.target, total)
        self.write(self.target, total >> 32, word=int(self.has("WIDE")))

    def IADD3(self) -> None:
        total = sum(map(self.read, self.inputs + self.predicates if self.has("X") else self.inputs))
        self.write(self.target, total)
        if not self.has("X"):
            for number, carry in enumerate(self.predicates):
                self.write(carry, total >> 32 > number)

    VIADD = IADD3

    def LEA(self) -> None:
        """A shift, then an addition."""
        low, addend, shift = self.read(self.inputs[0]) & WORD, self.read(self.inputs[1]), self.read(self.inputs[-1])
        if self.has("HI"):
            high = _signed(low) >> 31 if self.has("SX32") else self.read(self.inputs[2])
            total = ((high << 32 | low) << shift >> 32 & WORD) + addend + self.carry_in()
        else:
            total = (low << shift & WORD) + addend
        self.write(self.target, total)
        if self.predicates and not self.has("X"):
            self.write(self.predicates[0], total >> 32 > 0)

    def SHF(self) -> None:
        """Shifts two words as one."""
        low, shift, high = map(self.read, self.inputs)
        shift = shift & 31 if self.has("W") else np.minimum(shift, 63 if self.has("U64", "S64") else 32)
        both = high << 32 | low
        if self.has("L"):
            both = both << shift
        elif self.has("S32", "S64"):
            both = both >> shift
        else:
            both = (both.view(np.uint64) >> shift.view(np.uint64)).view(np.int64)
        self.write(self.target, both >> 32 if self.has("HI") else both)

    def LOP3(self) -> None:
        *is_nonzero, target, a, b, c, table, _ = self.operands
        result = _truth_table(table, *map(self.read, (a, b, c)))
        self.write(target, result)
        for predicate in is_nonzero:
            self.write(predicate, result != 0)

    def PLOP3(self) -> None:
        self.write(self.target, _truth_table(self.operands[5], *map(self.read, self.operands[2:5])) & 1)

    def ISETP(self) -> None:
        a, b = (self.typed(self.read(operand)) for operand in self.inputs)
        result, other = _COMPARISONS[self.modifiers[0]](a, b), self.read(self.operands[4]) == 1
        if self.has("EX"):  # the high words of a 64-bit comparison
            result = np.where(a == b, self.read(self.operands[5]) == 1, result)
        (join,) = (_JOINS[name] for name in self.modifiers if name in _JOINS)
        self.write(self.target, join(result, other))
        self.write(self.operands[1], join(~result, other))

    def SEL(self) -> None:
        self.write(self.target, np.where(self.read(self.predicates[0]), *map(self.read, self.inputs)))

    def IMNMX(self) -> None:
        *summands, other = map(self.read, self.inputs)
        a, b = self.typed(sum(summands)), self.typed(other)
        self.write(self.target, np.where(self.read(self.predicates[-1]), np.minimum(a, b), np.maximum(a, b)))

    VIMNMX = VIADDMNMX = IMNMX

    def PRMT(self) -> None:
        """Picks four of two words' bytes, or their signs."""
        low, choices, high = map(self.read, self.inputs)
        result = self.zero
        for place in range(4):
            choice = choices >> 4 * place
            byte = (high << 32 | low) >> 8 * (choice & 7) & 255
            result = result | np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
        self.write(self.target, result)

    def SGXT(self) -> None:
        value, bits = map(self.read, self.inputs)
        low, sign = value & (1 << bits) - 1, 1 << bits - 1
        self.write(self.target, low if self.has("U32") else (low ^ sign) - sign)

    def IABS(self) -> None:
        self.write(self.target, abs(_signed(self.read(self.inputs[0]))))

    def P2R(self) -> None:
        rest, mask = map(self.read, self.operands[2:])
        self.write(self.target, sum(self.read(f"P{bit}") << bit for bit in range(7)) & mask | rest & ~mask)

    def R2P(self) -> None:
        for bit in range(7):
            if int(self.operands[2], 16) >> bit & 1:
                self.write(f"P{bit}", self.read(self.operands[1]) >> bit & 1)

    def HFMA2(self) -> None:
        """With two zero factors it is the compiler's other way to load a constant."""
        halves = self.inputs[:1:-1] if self.inputs[:2] == ["-RZ", "RZ"] else [0, 0]
        self.write(self.target, self.zero + int(np.array(halves, float).astype(np.float16).view(np.uint32)[0]))

    def SHFL(self) -> None:
        self.write(self.operands[1], self.zero)

    # Integers are divided by way of these three.

    def I2F(self) -> None:
        self.write(self.target, _as_bits(self.typed(self.read(self.inputs[0]))))

    @np.errstate(all="ignore")
    def MUFU(self) -> None:
        self.write(self.target, _as_bits(1 / _as_float(self.read(self.inputs[0]))) if self.has("RCP") else self.zero)

    def F2I(self) -> None:
        self.write(self.target, np.nan_to_num(_as_float(self.read(self.inputs[0])).astype(float)).clip(0, WORD))
