"""Says which of some runs is best. It compares them only on the same photos, and names no winner within noise."""

from collections.abc import Sequence

from alexnet_cupy.inference.estimates import Errors, Estimate, Lead
from alexnet_cupy.pipelines.jobs.compare import Run, have_same_classes
from alexnet_cupy.text import some

SMALL_LEAD = 0.01


def verdict(runs: Sequence[Run]) -> str:
    """Goes by the mean error per class if all the runs have one, since their classes are then uneven."""
    if not (runs := [run for run in runs if run.errors]):
        return "No epoch has finished yet, so there is no error to report."
    ranking = _Ranking(runs)
    what, (best, *others) = ranking.measure, ranking.runs
    if not others:
        how = " Each was scored by a fit without it." * best.is_cross_validated
        return f"The {what} of {best.name} is {ranking.estimate(best)}.{how}"
    if not have_same_classes(runs):
        return "These runs learnt from different data, with other classes, so their errors do not compare."
    if not ranking.is_on_same_photos:
        return (
            "These runs cannot be told apart, since their errors are not known to be on the same photos. "
            f"{ranking.what_it_takes(others[0])} `compare --data` scores them all on photos that you give."
        )
    lowest, photos = ranking.estimate(best), f"on the same {ranking.estimate(best).images:,} photos"
    if not (rivals := ranking.rivals):
        against = some(f"{ranking.estimate(run).percent} for {run.name}" for run in others)
        title = "best" if others[1:] else "better"
        return f"The {title} run is {best.name}: its {what} is {lowest.percent}, against {against}, {photos}."
    figures = some(f"{run.name} has {ranking.estimate(run).percent}" for run in (best, *rivals))
    worse = some(run.name for run in others if run not in rivals)
    return (
        f"{'The best' if worse else 'These'} runs cannot be told apart: {photos}, by {what}, {figures}. "
        f"{ranking.what_it_takes(rivals[0])}{f' {best.name} is better than {worse}.' * bool(worse)}"
    )


def needs_photos(runs: Sequence[Run]) -> bool:
    """Returns whether scoring the runs again could tell more than they have recorded."""
    ranking = _Ranking(runs)
    return not ranking.is_on_same_photos or any(not run.outcomes for run in ranking.rivals)


class _Ranking:
    def __init__(self, runs: Sequence[Run]) -> None:
        self._errors: dict[Run, Errors] = {run: run.errors for run in runs if run.errors}
        self._by_class = all(errors.by_class for errors in self._errors.values())
        self.measure = "mean error per class" if self._by_class else "top-1 error"
        self.runs = sorted(self._errors, key=lambda run: self.estimate(run).error)
        keys = {errors.scored and errors.scored.key for errors in self._errors.values()}
        self.is_on_same_photos = len(keys) == 1 and None not in keys

    def estimate(self, run: Run) -> Estimate:
        errors = self._errors[run]
        return errors.by_class if self._by_class and errors.by_class else errors.by_image

    @property
    def rivals(self) -> list[Run]:
        """The runs that the first one does not clearly beat."""
        return [run for run in self.runs[1:] if not self._lead_over(run).is_real]

    def what_it_takes(self, rival: Run) -> str:
        lead = self._lead_over(rival)
        size = lead.size if lead.size > 1e-9 else SMALL_LEAD
        images = min(self.estimate(run).images for run in (self.runs[0], rival)) or 1
        is_paired, they = self._are_paired(rival), "The first two" if self.runs[2:] else "They"
        same = f"{they} get the same photos right. " * (is_paired and not lead.variance)
        photos = f"{'about' if is_paired else 'up to'} {lead.photos_to_show(size, images):,} photos"
        return f"{same}It would take {photos} to show a lead of {100 * size:.2g} point{'s' * (size != SMALL_LEAD)}."

    def _are_paired(self, other: Run) -> bool:
        return bool(self.is_on_same_photos and self.runs[0].outcomes and other.outcomes)

    def _lead_over(self, other: Run) -> Lead:
        best = self.runs[0]
        if self._are_paired(other):
            assert best.outcomes and other.outcomes
            return Lead.paired(best.outcomes, other.outcomes, self._by_class)
        return Lead.unpaired(self.estimate(best), self.estimate(other))
