"""The `alexnet-cupy` command."""

import atexit
import gc
import os
from itertools import pairwise
from typing import Any

import click

from alexnet_cupy import system
from alexnet_cupy.cli.classify import evaluate, features, neighbours, predict
from alexnet_cupy.cli.demo import demo
from alexnet_cupy.cli.hardware import bench, check
from alexnet_cupy.cli.prepare import prepare
from alexnet_cupy.cli.runs import compare, report
from alexnet_cupy.cli.show import dump_filters, show
from alexnet_cupy.cli.terminal import mend_streams, show_log
from alexnet_cupy.cli.train import adapt, train
from alexnet_cupy.cli.weights import export, import_, info
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.limits import CORES
from alexnet_cupy.text import printable

# Each command imports NumPy and the rest inside its function, so that `--help` is instant.
COMMANDS = [
    *(demo, prepare, adapt, train),
    *(evaluate, predict, features, neighbours, show, dump_filters, compare, report),
    *(info, import_, export, check, bench),
]

# Python's last garbage collection would walk every imported library, for a fifth of a second, and free nothing of use.
atexit.register(gc.freeze)


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        mend_streams()
        if (os.cpu_count() or 1) > CORES:  # BLAS and Arrow know nothing of a container's quota
            os.environ.setdefault("OMP_NUM_THREADS", str(CORES))
        return super().main(*arguments, **options, windows_expand_args=False)  # it would take [1] for a pattern

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = []
        try:
            for flag, word in pairwise(["", *args]):
                words += [word] if "--layout" in (flag, word.partition("=")[0]) else system.expand_wildcards(word)
        except ValueError as error:
            raise click.ClickException(printable(str(error))) from error
        return super().parse_args(ctx, words)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # not sorted

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MemoryError as error:
            has_no_net = ctx.invoked_subcommand in ("prepare", "import", "export", "info")
            remedy = "Check the input, or free some" if has_no_net else "Lower --batch-size or choose a smaller model"
            raise click.ClickException(f"Out of memory ({error}). {remedy}.") from error
        except BrokenPipeError:
            raise  # click ends quietly when the reader of the output has gone
        except (AlexNetError, OSError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(
    cls=_Commands, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="alexnet-cupy")
def main() -> None:
    """Train and study the 2012 AlexNet, on GPUs or on a laptop.

    \b
    Example:
      alexnet-cupy predict cat.jpg --weights caffe
      alexnet-cupy adapt --data photos
      alexnet-cupy prepare --imagenet /data
      alexnet-cupy train --gpus 0 1
      alexnet-cupy dump-filters conv1
    """
    show_log()
