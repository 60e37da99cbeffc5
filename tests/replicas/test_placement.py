import pytest

from alexnet_cupy.backends.process_group import ProcessGroup
from alexnet_cupy.config import DeviceOptions
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.training import replicas


class Rehearsal(ProcessGroup):
    """One rank of a job on several machines, with the others' answers known beforehand."""

    def __init__(self, rank, offers):
        self.rank, self.size, self.answers = rank, len(offers), [offers]

    def gather(self, value):
        return self.answers.pop() if self.answers else [value]


@pytest.mark.parametrize(
    ("hosts", "cards", "columns", "gpus_each", "expected"),
    [
        ("aabb", ["0123"] * 4, 2, None, [[0, 1], [2, 3], [0, 1], [2, 3]]),
        ("abab", ["0123"] * 4, 2, 1, [[0], [0], [1], [1]]),
        ("aaab", ["0123"] * 4, 2, None, [[0], [1], [2], [0]]),
        ("aa", ["0123"] * 2, 1, None, [[0], [1]]),
        ("aa", ["01", "23"], 2, None, [[0, 1], [0, 1]]),  # the scheduler shows each rank its own
    ],
)
def test_ranks_share_out_their_machines_cards(hosts, cards, columns, gpus_each, expected, machine):
    offers, found = [(host, list(own)) for host, own in zip(hosts, cards, strict=True)], []
    for rank, own in enumerate(cards):
        machine.hardware.gpus = len(own)
        devices = replicas.assign_devices(Rehearsal(rank, offers), DeviceOptions(gpus_per_replica=gpus_each), columns)
        found.append([device.gpu_id for device in devices])
    assert found == expected


def test_how_many_replicas_a_list_of_gpus_makes(machine):
    machine.hardware.gpus = 8

    def count(gpus, columns, gpus_each):
        return replicas.count_replicas(DeviceOptions(gpus=range(gpus), gpus_per_replica=gpus_each), lambda: columns)

    cases = {(2, 2, None): 1, (4, 2, None): 2, (2, 1, None): 2, (3, 2, 1): 3, (8, 2, 2): 4}
    assert {case: count(*case) for case in cases} == cases
    with pytest.raises(AlexNetError, match="one column"):
        count(4, 1, 2)
