"""Stream capture: operations become a graph's nodes, and events its edges."""

from tests.gpusim.machine import CudaError, machine

# cudaError_t
UNSUPPORTED, INVALIDATED, UNMATCHED, UNJOINED, ISOLATION = 900, 901, 903, 904, 905


class Capture:
    def __init__(self, origin):
        self.origin, self.gpu, self.is_void = origin, machine.gpu_of(origin), False
        self.nodes = []  # (stream, operation, the nodes that it directly follows)
        self.latest = {origin: frozenset()}

    def add(self, stream, operation):
        if self.is_void:
            raise CudaError(INVALIDATED)
        self.nodes.append((stream, operation, self.latest[stream]))
        self.latest[stream] = frozenset({len(self.nodes) - 1})

    def join(self, stream, nodes):
        """Waiting on a captured event draws a stream into the capture."""
        if machine.gpu_of(stream) != self.gpu:
            self.refuse(UNSUPPORTED, "takes a capture to a second card")
        machine.captures[stream] = self
        self.latest[stream] = self.latest.get(stream, frozenset()) | nodes

    def refuse(self, status, reason):
        self.is_void = True
        raise CudaError(status, reason)

    def end(self, stream):
        if stream != self.origin:
            self.refuse(UNMATCHED, "ends a capture that another stream began")
        for member in self.latest:
            del machine.captures[member]
        if self.is_void:
            raise CudaError(INVALIDATED)
        followed = self.latest[self.origin].union(*(before for _, _, before in self.nodes))
        if len(followed) < len(self.nodes):
            raise CudaError(UNJOINED, "leaves a stream unjoined")

    def replay(self, launcher):
        if machine.gpu_of(launcher) != self.gpu:
            raise CudaError(UNSUPPORTED, "launches a graph on another card")
        ordering, start, finished = machine.ordering, machine.ordering.now(launcher), []
        for stream, operation, before in self.nodes:
            branch = launcher if stream == self.origin else (launcher, stream)
            for clock in (start, *(finished[node] for node in before)):
                ordering.follow(branch, clock)
            machine.execute(branch, operation)
            finished.append(ordering.now(branch))
        for node in self.latest[self.origin]:
            ordering.follow(launcher, finished[node])


def forbid_during_capture(stream=None):
    """During this stream's capture or, without one, during any."""
    for member, capture in list(machine.captures.items()):
        if stream in (None, member):
            capture.refuse(UNSUPPORTED, "is not allowed during a capture")
