"""What LRU would have hit, and from that how far the learned order deserves to be trusted."""

from collections import OrderedDict

_DECAY = 0.5 ** (1 / 2000)  # for each request
_ALLOWANCE = 10  # typical prompts; keeping something for later loses hits before it wins any
_STRICTNESS = 4  # so that losing a fifth more than is excused halves the trust


class ShadowLRU:
    """Counts blocks by the time of their last use. LRU would have those from `horizon` on."""

    def __init__(self, num_blocks: int) -> None:
        self.horizon = 0
        self._size = self._room = num_blocks
        self._used_at: OrderedDict[int, int] = OrderedDict()

    def resize(self, num_blocks: int) -> None:
        self._room += num_blocks - self._size
        self._size = num_blocks

    def take(self, last_use: int, num_blocks: int) -> bool:
        """Blocks are about to be used again. Returns whether LRU would still have them."""
        if last_use < self.horizon:
            return False
        self._used_at[last_use] -= num_blocks
        if not self._used_at[last_use]:
            del self._used_at[last_use]
        self._room += num_blocks
        return True

    def put(self, now: int, num_blocks: int) -> None:
        """One block or more are used."""
        used_at = self._used_at
        used_at[now] = used_at.get(now, 0) + num_blocks
        self._room -= num_blocks
        while self._room < 0:
            oldest = next(iter(used_at))
            if oldest == now or -2 * self._room <= used_at[oldest]:
                break  # a request's blocks go together, once more than half of them would have
            self._room += used_at.pop(oldest)
            self.horizon = oldest + 1


class Trust:
    """1 while the policy has lately won as many hits from LRU as it has lost, and less if not."""

    def __init__(self) -> None:
        self.level = 1.0
        self.last_departure = -1  # when a victim other than LRU's was last chosen
        self._won = self._lost = self._blocks = self._requests = 0.0

    def note(self, num_blocks: int, lead: int) -> None:
        """A prompt of `num_blocks` has hit `lead` blocks more than it would have under LRU."""
        self._won = won = self._won * _DECAY + (lead if lead > 0 else 0)
        self._lost = lost = self._lost * _DECAY - (lead if lead < 0 else 0)
        self._blocks = self._blocks * _DECAY + num_blocks
        self._requests = self._requests * _DECAY + 1
        excused = won + _ALLOWANCE * self._blocks / self._requests
        self.level = 1.0 if lost <= excused else (excused / lost) ** _STRICTNESS
