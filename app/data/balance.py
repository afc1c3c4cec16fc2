"""Divides a step among ranks, lanes and packs. Every rank computes the same division."""

import heapq
import itertools
import math
from dataclasses import dataclass

from zerotune.data.packs import Layout, Reading, Unit

# Packs go side by side unless sharing less and waiting for the slower lane cost more than this factor.
LANE_GAIN = 1.2


@dataclass(frozen=True)
class Costs:
    """Compute, in units of one token's way through the layers."""

    label: float
    attended_pair: float


class _Item:
    def __init__(self, unit: Unit, layout: Layout, reading: Reading) -> None:
        self.unit, self.reading = unit, reading
        self.can_share = layout is Layout.TREE
        self.labels = self.size = self.pairs = self.longest = 0
        for index, sequence in enumerate(unit.sequences):
            places = reading.label_places(sequence)
            ids = reading.needed_ids(sequence, places) if self.can_share else sequence.input_ids
            if index == 0:
                self.first = self.last = ids
            shared = reading.shared_length(self.last, ids) if index and self.can_share else 0
            self.last, self.longest = ids, max(self.longest, len(ids))
            self.labels += len(places)
            self.size += len(ids) - shared
            self.pairs += (len(ids) ** 2 - shared**2) // 2
        # Sorting by this puts common prefixes side by side, or else similar lengths.
        self.order = self.first.tobytes() if self.can_share else self.longest.to_bytes(4)

    def shared_with(self, before: "_Item") -> int:
        return self.reading.shared_length(before.last, self.first) if self.can_share else 0

    def cost(self, shared: int, costs: Costs) -> float:
        return self.size - shared + costs.attended_pair * (self.pairs - shared**2 / 2) + costs.label * self.labels


def _units(pack: list[_Item]) -> list[Unit]:
    return [item.unit for item in pack]


@dataclass(frozen=True)
class Packer:
    layout: Layout
    reading: Reading
    pack_tokens: int
    costs: Costs
    ranks: int
    in_lockstep: bool  # From ZeRO stage 2, every backward pass is a collective.
    enough_tokens: float = math.inf  # Past this size, a pack takes only units that share much with it.

    def share(self, units: list[Unit], rank: int) -> list[tuple[list[Unit], int]]:
        """The units and the weight of each of the rank's packs."""
        items = self._items(units)
        shares = self._shares(items, self.ranks)
        own = [_units(pack) for pack in self._fill_packs(shares[rank])]
        passes = max(len(self._fill_packs(share)) for share in shares) if self.in_lockstep else 1
        filler = [min(items, key=lambda item: item.size).unit]
        return [(group, 1) for group in own] + [(filler, 0)] * (passes - len(own))

    def side_by_side(self, units: list[Unit], rank: int, lanes: int) -> list[list[Unit]]:
        """The rank's packs in the order in which its lanes should start them, or none where lanes would not pay."""
        return self._side_by_side(self._shares(self._items(units), self.ranks)[rank], lanes)

    def all_packs(self, units: list[Unit], lanes: int = 1) -> list[list[Unit]]:
        shares = self._shares(self._items(units), self.ranks)
        return [pack for own in shares for pack in self._side_by_side(own, lanes) or map(_units, self._fill_packs(own))]

    def _side_by_side(self, items: list[_Item], lanes: int) -> list[list[Unit]]:
        if not 1 < lanes <= len(items):
            return []
        timed, end = [], 0.0
        for lane in self._shares(items, lanes):
            start = 0.0
            for pack in self._fill_packs(lane):
                timed.append((start, _units(pack)))
                start += self._cost(pack)
            end = max(end, start)
        if lanes * end > LANE_GAIN * sum(map(self._cost, self._fill_packs(items))):
            return []
        return [pack for _, pack in sorted(timed, key=lambda entry: entry[0])]

    def _items(self, units: list[Unit]) -> list[_Item]:
        return sorted((_Item(unit, self.layout, self.reading) for unit in units), key=lambda item: item.order)

    def _cost(self, pack: list[_Item]) -> float:
        shared = [0, *(item.shared_with(before) for before, item in itertools.pairwise(pack))]
        return sum(item.cost(length, self.costs) for item, length in zip(pack, shared, strict=True))

    def _shares(self, items: list[_Item], workers: int) -> list[list[_Item]]:
        """Hands out families of similar sequences, the costliest first, each to the worker with the least work."""
        if workers == 1:
            return [items]
        loads = [(0.0, worker) for worker in range(workers)]
        shares: list[list[int]] = [[] for _ in range(workers)]
        for cost, members in sorted(self._families(items, workers), reverse=True):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + cost, worker))
            shares[worker] += members
        return [[items[index] for index in sorted(share)] for share in shares]

    def _families(self, items: list[_Item], workers: int) -> list[tuple[float, list[int]]]:
        """Runs of sequences that share much, none larger than a worker's fair share."""
        common = items[-1].shared_with(items[0])  # Every worker computes this part anyway.
        shared = [common, *(item.shared_with(before) for before, item in itertools.pairwise(items))]
        added = [item.cost(length, self.costs) for item, length in zip(items, shared, strict=True)]
        fair_share = sum(added) / workers
        families: list[tuple[float, list[int]]] = []
        for index, item in enumerate(items):
            alone = item.cost(common, self.costs)
            if families and added[index] < 0.75 * alone and families[-1][0] + added[index] / 2 <= fair_share:
                cost, members = families[-1]
                members.append(index)
                families[-1] = (cost + added[index], members)
            else:
                families.append((alone, [index]))
        return families

    def _fill_packs(self, share: list[_Item]) -> list[list[_Item]]:
        packs: list[list[_Item]] = []
        size = shortest = 0
        least = min(self.pack_tokens, self.enough_tokens)
        for index, item in enumerate(share):
            if self.layout is Layout.TREE:
                shared = item.shared_with(share[index - 1]) if index else 0
                size += item.size - shared
                fits = size <= (self.pack_tokens if 3 * shared > item.size else least)
            elif self.layout is Layout.PADDED and packs:
                rows = (len(packs[-1]) + 1) * len(item.unit.sequences)
                fits = rows * item.longest <= least and item.longest <= 1.25 * shortest + 16
            else:
                fits = False
            if not (packs and fits):
                packs.append([])
                size, shortest = item.size, item.longest
            packs[-1].append(item)
        return packs
