"""A line of `check`'s report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["passed", "warning", "failed", "skipped"]
    part: str
    detail: str

    @staticmethod
    def within(part: str, error: float, limit: float, what: str = "error") -> "Finding":
        return Finding("passed" if error <= limit else "failed", part, f"{what} {error:.1e}, limit {limit:.1e}")
