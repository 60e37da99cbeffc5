"""Which cards each replica takes."""

import logging
import socket
from collections.abc import Callable, Sequence
from typing import NamedTuple

from alexnet_cupy.backends.choice import NoGpuError, choose_devices, count_gpus, require_gpus
from alexnet_cupy.backends.interface import Device, Precision
from alexnet_cupy.backends.team import Team
from alexnet_cupy.errors import AlexNetError

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """What the user asked for."""

    gpus: Sequence[int] = ()
    cpu: bool = False
    precision: Precision | None = None
    gpus_per_replica: int | None = None


def count_replicas(placement: Placement, count_columns: Callable[[], int]) -> int:
    """For `--gpus` with no launcher."""
    gpus, cpu, _, gpus_each = placement
    if cpu or len(gpus) <= 1:
        return 1
    _require_columns(gpus_each, columns := count_columns())
    gpus_each = gpus_each or columns
    if len(gpus) <= gpus_each:
        return 1
    if len(gpus) % gpus_each:
        raise AlexNetError(f"{len(gpus)} GPUs do not make pairs. Give an even number, or --gpus-per-replica 1.")
    require_gpus(gpus)
    return len(gpus) // gpus_each


def deal_devices(team: Team, placement: Placement, columns: int) -> list[Device]:
    """Ranks that see the same cards share them out in order: a card for each column, if they suffice."""
    gpus, cpu, precision, gpus_each = placement
    _require_columns(gpus_each, columns)
    ids = [] if cpu else _usable(gpus)
    offers = team.gather((socket.gethostname(), _bus_ids(ids)))
    own: Sequence[int] = gpus
    if any(cards for _, cards in offers):
        takers = [offers.count(offer) for offer in offers]
        plenty = min(len(cards) // count for (_, cards), count in zip(offers, takers, strict=True))
        gpus_each = gpus_each or max(min(columns, plenty), 1)
        if plenty < gpus_each:
            raise AlexNetError(
                f"Each replica takes {gpus_each} GPU(s), and some machine has {plenty} for each of its ranks. "
                "Start fewer ranks there, or give --cpu."
            )
        first = offers[: team.rank].count(offers[team.rank]) * gpus_each
        own = ids[first : first + gpus_each]
        _require_distinct(team.gather((socket.gethostname(), _bus_ids(own))))
        if idle := ids[takers[team.rank] * gpus_each :]:
            log.warning("No rank takes GPU %s. Start more ranks.", ", ".join(map(str, idle)))

    devices = choose_devices(own, cpu, precision)
    if len(precisions := set(team.gather(devices[0].precision))) > 1:
        raise AlexNetError(f"The cards default to {' and '.join(sorted(precisions))}. Choose one with --precision.")
    return devices


def _require_columns(gpus_each: int | None, columns: int) -> None:
    if gpus_each and gpus_each > columns:
        raise AlexNetError("The model has one column, so a replica takes one GPU. Drop --gpus-per-replica.")


def _usable(gpus: Sequence[int]) -> list[int]:
    if gpus:
        require_gpus(gpus)
        return list(gpus)
    try:
        return list(range(count_gpus()))
    except NoGpuError:
        return []


def _bus_ids(ids: Sequence[int]) -> list[str]:
    """A scheduler may show each rank its own cards as 0 and 1, so ids do not tell cards apart."""
    if not ids:
        return []
    from alexnet_cupy.backends.cuda.device import bus_id

    return [bus_id(number) for number in ids]


def _require_distinct(replicas: Sequence[tuple[str, list[str]]]) -> None:
    """NCCL may hang if a card holds two ranks, even of different communicators."""
    cards = [(host, card) for host, own in replicas for card in own]
    if shared := [card for card in cards if cards.count(card) > 1]:
        host, card = shared[0]
        raise AlexNetError(f"The GPU at {card} on {host} would be used twice. Among replicas, give each card once.")
