"""Runs `prepare`, and gathers what it wrote and what it told the user."""

import re
from types import SimpleNamespace
from unittest.mock import patch

from alexnet_cupy.pipelines.dataset import prepare as module
from alexnet_cupy.pipelines.dataset.split import open_split, split_names


def prepare(photos, out, *settings, announce=lambda line: None, **options):
    lines = []
    with patch.object(module.log, "info", wraps=module.log.info) as info:
        module.prepare(photos, out, *settings, announce=lambda line: (lines.append(line), announce(line)), **options)
    logged = "\n".join(call.args[0] % call.args[1:] for call in info.call_args_list)

    def count(pattern):
        return int(found[1]) if (found := re.search(pattern, logged)) else 0

    return SimpleNamespace(
        layout=lines[0],
        images={name: len(open_split(out, name)) for name in split_names(out)},
        skipped=count(r"Skipped (\d+)"),
        reused=count(r"earlier run on (\d+)"),
    )
