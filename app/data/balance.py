"""Divides a step among ranks and packs. Every rank computes the same division."""

import heapq
from dataclasses import dataclass

from zerotune.data.examples import Sequence
from zerotune.data.packs import Layout, Pack, collate, common_length, label_places, needed_ids, weightless_pack


@dataclass(frozen=True)
class Costs:
    """Compute, in units of one token's way through the layers."""

    label: float
    attended_pair: float


class _Item:
    def __init__(self, sequence: Sequence, layout: Layout) -> None:
        self.sequence = sequence
        self.can_share = layout is Layout.TREE
        self.ids = needed_ids(sequence) if self.can_share else sequence.input_ids
        # Sorting by this puts common prefixes side by side, or else similar lengths.
        self.order = self.ids.tobytes() if self.can_share else len(self.ids).to_bytes(4)

    def shared_with(self, other: "_Item") -> int:
        return common_length(self.ids, other.ids) if self.can_share else 0

    def cost(self, shared: int, costs: Costs) -> float:
        pairs = (len(self.ids) ** 2 - shared**2) / 2
        return len(self.ids) - shared + costs.attended_pair * pairs + costs.label * len(label_places(self.sequence))


@dataclass(frozen=True)
class Packer:
    layout: Layout
    pack_tokens: int
    costs: Costs
    ranks: int
    in_lockstep: bool  # From ZeRO stage 2, every backward pass is a collective.

    def packs(self, sequences: list[Sequence], rank: int) -> list[Pack]:
        shares = self.divide(sequences)
        packs = [collate(group, self.layout) for group in shares[rank]]
        passes = max(map(len, shares)) if self.in_lockstep else 1
        return packs + [weightless_pack(sequences[0], self.layout) for _ in range(passes - len(packs))]

    def divide(self, sequences: list[Sequence]) -> list[list[list[Sequence]]]:
        """For each rank, the sequences of each of its packs."""
        items = sorted((_Item(sequence, self.layout) for sequence in sequences), key=lambda item: item.order)
        return [self._fill_packs(share) for share in self._shares(items)]

    def _shares(self, items: list[_Item]) -> list[list[_Item]]:
        """Hands out families of similar sequences, the costliest first, each to the rank with the least work."""
        if self.ranks == 1:
            return [items]
        loads = [(0.0, rank) for rank in range(self.ranks)]
        shares: list[list[int]] = [[] for _ in range(self.ranks)]
        for cost, members in sorted(self._families(items), reverse=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost, rank))
            shares[rank] += members
        return [[items[index] for index in sorted(share)] for share in shares]

    def _families(self, items: list[_Item]) -> list[tuple[float, list[int]]]:
        """Runs of sequences that share much, none larger than a rank's fair share."""
        common = items[0].shared_with(items[-1])  # Every rank computes this part anyway.
        shared = [common, *(item.shared_with(before) for before, item in zip(items, items[1:], strict=False))]
        added = [item.cost(length, self.costs) for item, length in zip(items, shared, strict=True)]
        fair_share = sum(added) / self.ranks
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

    def _fill_packs(self, share: list[_Item]) -> list[list[Sequence]]:
        packs: list[list[Sequence]] = []
        size = 0
        for index, item in enumerate(share):
            if self.layout is Layout.TREE:
                size += len(item.ids) - (item.shared_with(share[index - 1]) if index else 0)
                fits = size <= self.pack_tokens
            elif self.layout is Layout.PADDED and packs:
                rows, shortest = len(packs[-1]) + 1, len(packs[-1][0].input_ids)
                fits = rows * len(item.ids) <= self.pack_tokens and len(item.ids) <= 1.25 * shortest + 16
            else:
                fits = False
            if not (packs and fits):
                packs.append([])
                size = len(item.ids)
            packs[-1].append(item.sequence)
        return packs
