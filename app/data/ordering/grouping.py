"""Lays an epoch out so that examples with the same prompt fall into the same step."""

import collections
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerotune.data.ordering.shuffling import Indices, scramble

LOOK_AHEAD = 64


def grouped_order(keys: NDArray[Any], step_size: int, seed: int | None) -> Indices:
    """An order of the examples with `keys`. Without a seed, groups come as their first examples do."""
    _, firsts, groups, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    group_order = np.argsort(firsts if seed is None else scramble(keys[firsts], seed), kind="stable")
    members, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
    waiting = collections.deque(zip(starts[group_order].tolist(), sizes[group_order].tolist(), strict=True))
    places, room = list[int](), step_size
    while waiting:
        # The first group that fits the step. Steps keep their size, so if none does, one is split.
        ahead = zip(range(LOOK_AHEAD if room < step_size else 1), waiting, strict=False)
        choice = next((number for number, (_, size) in ahead if size <= room), 0)
        start, size = waiting[choice]
        del waiting[choice]
        if size > room:
            waiting.appendleft((start + room, size - room))
            size = room
        places += range(start, start + size)
        room = room - size or step_size
    return members[places]
