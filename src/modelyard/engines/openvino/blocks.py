"""The cache's blocks: who holds each, and which prefix it can stand in for once it is let go."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 32  # fixed by OpenVINO's kernel


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def prefix_name(before: bytes, ids: Sequence[int]) -> bytes:
    """Names a full block by its own tokens and all that came before them."""
    return hashlib.blake2b(before + array("i", ids).tobytes(), digest_size=16).digest()


class Blocks:
    def __init__(self, count: int) -> None:
        self._blank = list(reversed(range(count)))
        self._kept: OrderedDict[int, None] = OrderedDict()  # held by none; the stalest first
        self._holders: Counter[int] = Counter()
        self._names: dict[int, bytes] = {}
        self._by_name: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._kept)

    def take(self) -> int:
        if not self._blank:
            stalest, _ = self._kept.popitem(last=False)
            del self._by_name[self._names.pop(stalest)]
            self._blank.append(stalest)
        return self.share(self._blank.pop())

    def share(self, block: int) -> int:
        self._kept.pop(block, None)
        self._holders[block] += 1
        return block

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def name(self, block: int, name: bytes) -> None:
        if name not in self._by_name:
            self._names[block], self._by_name[name] = name, block

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix loses its end first
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._kept[block] = None
            else:
                self._blank.append(block)
