"""The verdicts of `docs/paper.md`, and the measurements behind them."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from experiments.claims import Finding, Side


def verdict_table(findings: Sequence[Finding]) -> str:
    rows = [
        (found.claim.statement, found.claim.published, str(found.effect), found.verdict, f"`{found.claim.experiment}`")
        for found in findings
    ]
    return markdown_table(("section and claim", "published effect", "ours", "verdict", "NAME"), rows)


def measurement_table(findings: Sequence[Finding]) -> str:
    rows = [
        (f"`{found.claim.experiment}`", found.claim.quantity.name, _summary(found.lower), _summary(found.higher))
        for found in findings
    ]
    return markdown_table(("NAME", "quantity", "should be lower", "should be higher"), rows)


def _summary(side: Side) -> str:
    spread = f" ± {stdev(side.values):.1f}" if len(side.runs) > 1 else ""
    return f"{side.label}: {fmean(side.values):.1f}{spread}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
