"""Properties of packs, of their division among ranks, and of the attention that they imply."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotune.data.balance import Costs, Packer
from zerotune.data.examples import Sequence
from zerotune.data.packs import Layout, Reading, Unit, collate
from zerotune.models.flex import BLOCK, FlexPlan
from zerotune.models.fused.dropout import seeded_apart
from zerotune.models.tiled_attention import Weighing, attend_in_tiles
from zerotune.models.tiles import cut_tiles

COSTS = Costs(label=0.2, attended_pair=1e-4)


def unit(ids, labelled_from=1):
    ids = np.array(ids, np.int32)
    return Unit([Sequence(ids, np.where(np.arange(len(ids)) < min(labelled_from, len(ids) - 1), -100, ids))])


# Few distinct tokens, so that rows often share.
units = st.lists(
    st.builds(unit, st.lists(st.integers(0, 2), min_size=2, max_size=9), st.integers(1, 8)), min_size=1, max_size=12
)


def visibility(tree):
    places = np.arange(len(tree.positions))[:, None]
    return (tree.seen_from <= places) & (places < tree.seen_until)


@given(units, st.integers(1, 5), st.integers(1, 30), st.booleans())
def test_each_label_is_predicted_once_from_exactly_its_own_context(units, ranks, pack_tokens, in_lockstep):
    rows = [one.sequences[0] for one in units]
    expected = Counter(
        (tuple(ids[:at]), labels[at]) for ids, labels in rows for at in range(1, len(ids)) if labels[at] != -100
    )
    packer, found = Packer(Layout.TREE, Reading(), pack_tokens, COSTS, ranks, in_lockstep), Counter()
    shares = [packer.share(units, rank) for rank in range(ranks)]
    assert all(shares) and (not in_lockstep or len(set(map(len, shares))) == 1)
    for group, weight in (pack for share in shares for pack in share):
        pack = collate(group, Layout.TREE, Reading())
        assert len(group) == 1 or pack.computed_tokens <= pack_tokens
        for at, target, count in zip(pack.label_at, pack.targets, pack.counts, strict=True):
            seen = visibility(pack.tree)[at]
            assert pack.tree.positions[seen].tolist() == list(range(seen.sum()))
            found[tuple(pack.inputs["input_ids"][0, seen]), target] += weight * count
    assert +found == expected


@given(units, st.integers(1, 3), st.integers(1, 30))
def test_lanes_take_just_the_units_of_their_rank(units, ranks, pack_tokens):
    packer = Packer(Layout.TREE, Reading(), pack_tokens, COSTS, ranks, False)
    for rank in range(ranks):
        own = [id(one) for group, weight in packer.share(units, rank) for one in group if weight]
        groups = packer.side_by_side(units, rank, lanes=2)
        assert len(groups) != 1 and sorted(id(one) for group in groups for one in group) in ([], sorted(own))


def test_lanes_are_used_only_where_they_stay_busy():
    packer = Packer(Layout.TREE, Reading(), 1000, COSTS, 1, False)

    def packs(*lengths, shared=0):
        return len(packer.side_by_side([unit([9] * shared + [n] * size) for n, size in enumerate(lengths)], 0, 2))

    assert packs(500, 300, 200) == 2 and packs(900, 900, 900, 900) == 4
    assert packs(900, 100) == packs(900, 900, 900) == packs(20, 20, shared=800) == 0


@given(units)
def test_a_pack_computes_each_distinct_prefix_once(units):
    ((group, _),) = Packer(Layout.TREE, Reading(), 10**6, COSTS, 1, False).share(units, 0)
    prefixes = {
        tuple(one.sequences[0].input_ids[:at]) for one in units for at in range(1, len(one.sequences[0].input_ids))
    }
    assert collate(group, Layout.TREE, Reading()).computed_tokens == len(prefixes)


@pytest.mark.parametrize("ranks", [8, 64, 512])
def test_ranks_are_balanced_to_five_percent(ranks):
    chance = np.random.default_rng(ranks)
    lengths = chance.lognormal(5, 0.7, 16 * ranks).astype(int).clip(8, 1500)
    rows = [unit([*range(30), *chance.integers(1000, size=length)], 30 + length // 3) for length in lengths]
    packer = Packer(Layout.TREE, Reading(), 10**6, COSTS, ranks, False)
    packs = [collate(group, Layout.TREE, Reading()) for group in packer.all_packs(rows)]
    loads = [
        pack.computed_tokens + COSTS.label * len(pack.targets) + COSTS.attended_pair * pack.tree.positions.sum()
        for pack in packs
    ]
    assert len(loads) == ranks and max(loads) < 1.05 * np.mean(loads)


def branching_tree(reading):
    chance = np.random.default_rng(0)
    trunk = [*chance.integers(5, 99, 150), 3]
    rows = [unit([*trunk[: 151 if n % 2 else 90], *chance.integers(5, 99, 40 * n), 3, 7]) for n in (1, 3, 5, 2, 4)]
    return collate(rows, Layout.TREE, reading).tree


def dense_mask(tree, window):
    return torch.from_numpy(visibility(tree) & (tree.positions[:, None] - tree.positions < (window or 10**6)))


CASES = [(Reading(), None), (Reading(), 70), (Reading(open_until=3), None), (Reading(ahead=0), None)]


@pytest.mark.parametrize(("reading", "window"), CASES)
def test_flex_attentions_blocks_and_mask_say_what_the_tree_says(reading, window):
    tree = branching_tree(reading)
    size, mask = len(tree.positions), FlexPlan(tree, window, torch.device("cpu")).block_mask
    places = torch.arange(mask.shape[-1])
    stated, found = mask.mask_mod(0, 0, places[:, None], places), torch.zeros(mask.shape[-2:], dtype=torch.bool)
    for counts, blocks, values in (
        (mask.kv_num_blocks, mask.kv_indices, stated),
        (mask.full_kv_num_blocks, mask.full_kv_indices, torch.ones_like(stated)),
    ):
        for row, count in enumerate(counts[0, 0]):
            for column in blocks[0, 0, row, :count].tolist():
                block = slice(row * BLOCK, (row + 1) * BLOCK), slice(column * BLOCK, (column + 1) * BLOCK)
                found[block] = values[block]
    assert found[:size, :size].equal(dense_mask(tree, window)) and not found[:size, size:].any() and found.any(1).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("reading", "window"), CASES)
def test_attention_over_a_tree_equals_dense_attention(reading, window, device):
    tree, device = branching_tree(reading), torch.device(device)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(tree.positions), 16, device=device, requires_grad=True) for heads in (4, 2, 2)]
    mask = dense_mask(tree, window).to(device)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).transpose(1, 2)
    outputs = [attend_in_tiles(cut_tiles(tree, 0, window, device, torch.float32), *inputs, 0.25, None, Weighing())]
    if device.type == "cuda":
        outputs.append(FlexPlan(tree, window, device).attend(*inputs, 0.25, None))
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    for output in outputs:
        torch.testing.assert_close(
            (output, *torch.autograd.grad(output.square().sum(), inputs)), (expected, *gradients), atol=2e-4, rtol=1e-3
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    units, st.integers(0, 2), st.builds(Weighing, st.sampled_from([None, 0.7]), st.sampled_from([0, 0.4])), st.data()
)
def test_the_tiles_gradient_is_that_of_their_output(device, units, trunk, weighing, data):
    """By finite differences, also where a lane's backward pass has to make the dropout's mask again."""
    tree = collate(units, Layout.TREE, Reading()).tree.under(trunk)
    weighing = replace(weighing, keeps_scores=data.draw(st.booleans()), softmax_fp32=data.draw(st.booleans()))
    with mock.patch.multiple("zerotune.models.tiles", CPU_QUERIES=4, GPU_QUERIES=4):
        tiles = cut_tiles(tree, trunk, data.draw(st.sampled_from([None, 3])), torch.device(device), torch.float64)
    size = len(tree.positions)
    shapes = [(1, 4, size - trunk, 3), (1, 2, size, 3), (1, 2, size, 2)] + [(4,)] * data.draw(st.booleans())
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]

    def attend(query, key, value, sinks=None):
        with seeded_apart(5):
            return attend_in_tiles(tiles, query, key, value, 0.6, sinks, weighing)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
