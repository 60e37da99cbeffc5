"""What to tell the user after a divergence. A lower rate only helps from a checkpoint that is still sane."""

from collections.abc import Callable
from functools import partial

from alexnet_cupy.backends.team import Team
from alexnet_cupy.checkpoint.state import Settings
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.schema import TrainingSpec
from alexnet_cupy.training.run_folder import RunFolder


def way_out(
    team: Team,
    folder: RunFolder | None,
    is_sane: Callable[[WeightsFile], bool],
    rate: float,
    settings: Settings,
    recipe: TrainingSpec,
) -> str:
    """Every replica takes part, since `is_sane` trains. If only `previous.h5` is, the run goes back to it."""
    wider = ", or --precision fp32" if settings.precision == "fp16" else ""
    any_saved = False
    for name in ("last.h5", "previous.h5"):
        saved = team.from_leader(partial(folder.read_if_whole, name) if folder else lambda: None)
        if not (saved and saved.state):
            continue
        any_saved = True
        if is_sane(saved):
            if folder and name == "previous.h5":
                folder.go_back(saved)
            lower = min(rate / 10, saved.state.schedule.at(saved.step, recipe) or rate)
            return (
                f"The checkpoint of step {saved.step:,} is sound, and is kept. "
                f"Run the command again with a lower rate, such as --lr {lower:.2g}{wider}."
            )

    lower = min(settings.lr / 10, recipe.learning_rate, 0.1)
    if any_saved:
        return f"The saved weights are ruined too. Start anew in another --run, with --lr {lower:.2g} or less{wider}."
    return f"Nothing was saved. Run the command again with a lower rate, such as --lr {lower:.2g}{wider}."
