"""Properties of the order: once an epoch, shares by the mix, budgets, groups, and no dependence on history."""

import collections
import json

import numpy as np
import pytest
from data_helpers import PAIRS, listed, prepare, refused
from hypothesis import given
from hypothesis import strategies as st

from zerotune.config.data_options import BatchOptions, DataOptions
from zerotune.config.values import flatten
from zerotune.data.dataset import FACTS, PromptDataset
from zerotune.data.ordering.shuffling import shuffled, shuffled_by_shard
from zerotune.data.settling import settle_batch
from zerotune.data.steps import steps_over

SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=4)
SEEDS = st.integers(0, 2**63 - 1)


class Numbered(PromptDataset):
    """A source whose examples are their own numbers."""

    fingerprint = ""

    def __init__(self, size, **facts):
        self.facts = np.zeros(size, FACTS)
        for name, values in facts.items():
            self.facts[name] = values

    def __getitem__(self, index):
        assert 0 <= index < len(self)
        return index


def steps_of(sources, objective="causal", **options):
    batch = settle_batch(BatchOptions(**options), DataOptions(objective=objective), ranks=1)
    return steps_over([Numbered(s) if isinstance(s, int) else s for s in sources], batch, objective)


def step_of(steps, number):
    step = steps[number]
    return list(zip(step.sources.tolist(), step.examples, strict=True))


def epoch_of(steps, epoch):
    return [step_of(steps, (epoch - 1) * steps.per_epoch + place + 1) for place in range(steps.per_epoch)]


def everything(sizes):
    return [(source, index) for source, size in enumerate(sizes) for index in range(size)]


@given(SIZES, st.integers(1, 20), SEEDS, st.integers(1, 10**9), st.booleans(), st.booleans())
def test_each_row_comes_once_an_epoch(sizes, batch, seed, epoch, shuffle, group):
    sources = [Numbered(size, prompt=1, prompt_key=np.arange(size) % 5) for size in sizes]
    steps = steps_of(sources, global_batch_size=batch, seed=seed, shuffle=shuffle, group_prompts=group)
    found = epoch_of(steps, epoch)
    assert {len(step) for step in found[:-1]} <= {batch}
    assert (sorted if shuffle or group else list)(sum(found, [])) == everything(sizes)
    assert steps.epoch(epoch * steps.per_epoch) == epoch == steps.epoch(epoch * steps.per_epoch + 1) - 1


def test_the_order_is_fixed_for_good():
    """A run that resumes under another version must get the same rows."""
    assert steps_of([1000], global_batch_size=6)[2].examples == [878, 203, 876, 778, 445, 615]


def test_orders_differ_by_epoch_and_seed_and_are_even():
    orders = [sum(epoch_of(steps_of([50], seed=seed), epoch), []) for seed in (1, 2) for epoch in (1, 2)]
    assert len(set(map(tuple, orders))) == 4
    seeds = np.repeat(np.arange(12_000, dtype=np.uint64) * np.uint64(0x123456789ABCDEF), 4)
    counts = collections.Counter(map(tuple, shuffled(np.tile(np.arange(4), 12_000), 4, seeds).reshape(-1, 4).tolist()))
    assert len(counts) == 24 and 400 < min(counts.values()) <= max(counts.values()) < 600


def test_a_step_makes_no_order_of_the_whole():
    found = shuffled(np.arange(16), 10**15, 7)
    assert len(set(found.tolist())) == 16 and 10**14 < found.max() < 10**15
    assert len(steps_of([1000], global_batch_size=4)[10**9].examples) == 4


def test_drop_last():
    assert [len(step) for step in epoch_of(steps_of([10], global_batch_size=4, drop_last=True), 2)] == [4, 4]
    with refused("--drop_last"):
        steps_of([3], drop_last=True)


def test_the_reference_shares():
    assert steps_of([1000, 100, 10], mix="temperature").probabilities == pytest.approx(
        [0.49284, 0.31096, 0.19620], abs=1e-5
    )
    assert steps_of([30, 10]).probabilities == [0.75, 0.25]
    assert steps_of([30, 10], mix="probabilities").probabilities == [0.5, 0.5]
    assert [source for source, _ in step_of(steps_of([9, 1, 3], mix="round_robin"), 1)] == [0, 1, 2] * 4 + [0]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=1, max_size=5), st.floats(0.1, 20), SEEDS)
def test_shares_follow_the_mix_and_a_source_starts_again_when_it_runs_out(sources, temperature, seed):
    sizes, weights = zip(*sources, strict=True)
    mix = {"mix_probabilities": tuple(weight / sum(weights) for weight in weights)} if sum(weights) % 2 else {}
    steps = steps_of(sizes, seed=seed, global_batch_size=40, **mix or {"mix_temperature": temperature})
    drawn = sum((step for epoch in (1, 2, 3) for step in epoch_of(steps, epoch)), [])
    assert len(drawn) == 3 * sum(sizes)
    weights = weights if mix else [size ** (1 / temperature) for size in sizes]
    for source, size in enumerate(sizes):
        own = [index for found, index in drawn if found == source]
        assert abs(len(own) - len(drawn) * weights[source] / sum(weights)) <= 1.5
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(indices)) == len(indices) for indices in passes)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=25), min_size=1, max_size=3
    ),
    st.integers(5, 80),
    st.sampled_from(["causal", "seq2seq"]),
    st.booleans(),
    st.integers(1, 10**6),
)
def test_steps_by_tokens(sides, budget, objective, shuffle, epoch):
    sources = [Numbered(len(rows), prompt=[row[0] for row in rows], length=list(map(sum, rows))) for rows in sides]
    found = epoch_of(steps_of(sources, objective, tokens_in_batch=budget, shuffle=shuffle), epoch)
    assert (sorted if shuffle else list)(sum(found, [])) == everything(map(len, sides))
    for step in found:
        rows = np.array([sides[source][index] for source, index in step])
        assert (
            len(step) == 1 or (rows.max(axis=0).sum() * len(rows) if objective == "seq2seq" else rows.sum()) <= budget
        )


def test_steps_by_tokens_have_little_padding_change_by_epoch_and_follow_the_mix():
    chance = np.random.default_rng(0)
    left, right = chance.integers(5, 25, (2, 6000))
    long, short = Numbered(6000, prompt=left, length=left + right), Numbered(600, prompt=3, length=6)
    steps = steps_of([long], "seq2seq", tokens_in_batch=1000)
    first, second = ([[index for _, index in step] for step in epoch_of(steps, epoch)] for epoch in (1, 2))
    assert (left + right).sum() / (1000 * steps.per_epoch) > 0.9
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    mixed = steps_of([long, short], "seq2seq", tokens_in_batch=1000, mix_probabilities=(0.3, 0.7))
    drawn = [source for epoch in (1, 2, 3) for step in epoch_of(mixed, epoch) for source, _ in step]
    assert np.mean(drawn) == pytest.approx(0.7, abs=0.02) and len(drawn) == pytest.approx(3 * 6600, rel=0.05)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.integers(0, 30), SEEDS)
def test_shards_are_shuffled_whole_and_examples_within_windows(sizes, window, seed):
    places, ends = np.arange(sum(sizes)), np.cumsum(sizes)
    by_shard, found = (shuffled_by_shard(places, np.array(sizes), size, seed).tolist() for size in (0, window))
    assert sorted(found) == places.tolist()
    assert all(after == before + 1 or before + 1 in ends for before, after in zip(by_shard, by_shard[1:], strict=False))
    assert all(abs(by_shard.index(index) - place) < max(window, 1) for place, index in enumerate(found))


def test_equal_prompts_share_a_step(model, file_of):
    rows = [
        {"prompt": f"Document {number}: " + "text " * 9, "completion": str(copy)}
        for copy in range(4)
        for number in range(40)
        if copy <= number % 4
    ]
    options = {"train_path": file_of(*rows), "global_batch_size": 10}
    [advice] = prepare(model, **options).advice
    assert "--group_prompts" in advice and prepare(model, train_path=file_of(*PAIRS), global_batch_size=2).advice == []
    grouped = prepare(model, **options, group_prompts=True)
    prompts = [{ids[labels == -100].tobytes() for [(ids, labels)] in grouped.steps[k].examples} for k in range(1, 21)]
    assert 40 <= sum(map(len, prompts[:10])) <= 42 and prompts[:10] != prompts[10:] and not grouped.advice


def test_settled_options_repeat_the_steps_on_any_number_of_ranks(model, file_of):
    paths = [file_of(*PAIRS[:7]), file_of(*PAIRS[7:])]
    first = prepare(model, ranks=2, train_path=paths, per_device_train_batch_size=3, mix_temperature=2)
    saved = {name: value for part in (first.options.data, first.options.batch) for name, value in flatten(part).items()}
    again = prepare(model, ranks=5, **{name: value for name, value in saved.items() if value != []})
    assert again.options == first.options and json.loads(json.dumps(first.steps.identity)) == again.steps.identity
    for step in (9, 1, 2):
        assert list(map(listed, again.steps[step].examples)) == list(map(listed, first.steps[step].examples))
    other = prepare(model, train_path=paths, global_batch_size=6, mix_temperature=3, max_steps=4).steps.identity
    assert [key for key in other if other[key] != first.steps.identity[key]] == ["mix_temperature"]


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"mix_probabilities": (1.0,)}, "1 values for 2"),
        ({"mix_probabilities": (0.5, 0.9)}, "add up"),
        ({"mix": "concat", "mix_temperature": 2}, "contradicts"),
        ({"mix_probabilities": (0.5, 0.5), "mix_temperature": 2}, "contradicts"),
        ({"tokens_in_batch": 9, "global_batch_size": 2}, "--global_batch_size"),
        ({"tokens_in_batch": 9, "drop_last": True}, "--drop_last"),
        ({"shard_strategy": "replicate"}, "--metadata_file"),
        ({"tar_shuffle_n": 7}, "--metadata_file"),
    ],
)
def test_options_that_cannot_apply(options, word):
    with refused(word):
        steps_of([3, 4], **options)
