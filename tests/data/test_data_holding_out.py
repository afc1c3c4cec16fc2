"""--val_size and --max_samples."""

import pytest
from data_helpers import examples, examples_of, inspected, prepare, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from support.launch import zerotune

ROWS = [{"prompt": f"Count {number}.", "completion": f"It is {number}."} for number in range(40)]


def sides(model, **options):
    prepared = prepare(model, **options)
    return [
        [example for found in sets for example in examples_of(found)]
        for sets in (prepared.steps.sources, prepared.eval_sets)
    ]


@pytest.mark.parametrize(("size", "count"), [(0.1, 4), (0.001, 1), (1, 1), (7, 7)])
def test_a_share_or_a_count_by_the_seed(model, file_of, size, count):
    path = file_of(*ROWS)
    trained, held = sides(model, train_path=path, val_size=size)
    assert len(held) == count and sorted(trained + held) == sorted(examples(model, train_path=path))
    assert (
        sides(model, train_path=path, val_size=size)[1]
        == held
        != sides(model, train_path=path, val_size=size, seed=1)[1]
    )
    lines = inspected(model, train_path=path, val_size=size, json=True)
    assert [[(line["input_ids"], line["labels"])] for line in lines] == trained


def test_a_prompt_stays_on_one_side_across_sources(model, file_of):
    prompts = st.lists(st.integers(0, 12), min_size=8, max_size=30).filter(lambda numbers: len(set(numbers)) > 6)

    @settings(max_examples=15, deadline=None)
    @given(prompts, prompts, st.integers(0, 99))
    def stays(first, second, seed):
        paths = [
            file_of(*({"prompt": f"Count {number}.", "completion": str(place)} for place, number in enumerate(numbers)))
            for numbers in (first, second)
        ]
        trained, held = (
            {tuple(ids[: labels.count(-100)]) for [(ids, labels)] in side}
            for side in sides(model, train_path=paths, val_size=0.2, seed=seed)
        )
        assert held and trained and not held & trained

    stays()


def test_the_pieces_of_a_text_stay_together(model, file_of):
    rows = [{"text": str(digit) * 30} for digit in range(10)]
    trained, held = sides(model, train_path=file_of(*rows), val_size=0.2, max_len=8)
    assert len(held) == 8 and not {ids[0] for [(ids, _)] in trained} & {ids[0] for [(ids, _)] in held}


def test_max_samples_comes_first_and_reads_no_further(model, file_of):
    trained, held = sides(model, train_path=file_of(*ROWS[:10], {"broken": 1}), max_samples=10, val_size=0.2)
    assert len(held) == 2 and sorted(trained + held) == sorted(examples(model, train_path=file_of(*ROWS[:10])))


def test_shards_hold_the_same_rows_out(model, file_of, tmp_path):
    path = file_of(*ROWS)
    zerotune("shard", model_name_or_path=model, train_path=path, output_dir=tmp_path / "s", shard_size=3).succeeded()
    options = {"max_samples": 30, "val_size": 0.5}
    assert sides(model, metadata_file=tmp_path / "s/metadata.json", **options) == sides(
        model, train_path=path, **options
    )
    steps = prepare(model, metadata_file=tmp_path / "s/metadata.json", **options).steps
    assert len({example[0].input_ids.tobytes() for example in steps[1].examples}) == 15


def test_questions_are_those_of_the_held_out_rows(model, file_of):
    prepared = prepare(model, training=False, train_path=file_of(*ROWS), val_size=5)
    [held] = prepared.eval_sets
    prompts = [ids[: labels.count(-100)] for [(ids, labels)] in examples_of(held)]
    assert [question.prompt.tolist() for question in prepared.questions(held)] == prompts


def test_sizes_that_cannot_be(model, file_of):
    for rows, size, words in [(ROWS, 40, "leaves nothing"), (ROWS[:1] * 9, 0.2, "1 different"), (ROWS, 1.5, "whole")]:
        with refused("--val_size", words):
            prepare(model, train_path=file_of(*rows), val_size=size)
