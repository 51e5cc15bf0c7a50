"""A dict that forgets."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST_ENTRIES = 256


class Latest(OrderedDict[K, V]):
    """The entries that were noted last, oldest first."""

    def note(self, key: K, value: V) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > _MOST_ENTRIES:
            self.popitem(last=False)
