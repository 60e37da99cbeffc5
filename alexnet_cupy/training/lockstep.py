"""Where the replicas' training loops meet, so that all see the same scores, and stop or save at the same step."""

import time
from signal import Signals

from alexnet_cupy.batch import Scores
from alexnet_cupy.network.network import Network
from alexnet_cupy.training.signals import Interruption

SECONDS_BETWEEN_SAVES = 300.0


class Lockstep:
    def __init__(self, network: Network, interruption: Interruption) -> None:
        self._network, self._interruption = network, interruption
        self.signal: Signals | None = None
        """Any replica's, as of the last meeting."""
        self.saved_at, self.save_is_due = time.monotonic(), False

    def collect(self, everything: bool = False) -> list[Scores]:
        """As `Network.collect`, but each batch's scores are summed over the replicas."""
        finished = self._network.collect(everything)
        is_due = time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES
        reports = self._network.team.gather((finished, self._interruption.signal, is_due))
        scores, signals, dues = zip(*reports, strict=True)
        self.signal, self.save_is_due = next(filter(None, signals), None), dues[0]  # only the leader saves
        return [sum(shares, Scores()) for shares in zip(*scores, strict=True)]

    def may_go_on(self) -> bool:
        """For when no batch is in flight."""
        self.collect()
        return not self.signal
