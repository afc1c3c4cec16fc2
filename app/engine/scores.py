"""Scores of generated answers against their references. BLEU and chrF run to 100, the others to 1."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise

# These scripts put no spaces between words, so each character counts as one.
UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002ffff"
WORD = re.compile(rf"[{UNSPACED}]|(?:(?![{UNSPACED}])[^\W_])+")
SCORES_OF = {"rouge": ("rouge1", "rouge2", "rougeL")}


def score_names(metrics: Iterable[str]) -> list[str]:
    return [name for metric in metrics for name in SCORES_OF.get(metric, (metric,))]


def text_scores(metrics: Iterable[str], answers: list[str], references: list[str]) -> dict[str, float]:
    scores = {}
    for name in score_names(metrics):
        if name in ("bleu", "chrf"):
            scores[name] = _sacrebleu(name, answers, references)
        else:
            scores[name] = statistics.fmean(map(BY_ROW[name], answers, references))
    return scores


def _sacrebleu(name: str, answers: list[str], references: list[str]) -> float:
    from sacrebleu.metrics import BLEU, CHRF

    is_chinese = 2 * sum(bool(re.search(f"[{UNSPACED}]", text)) for text in references) > len(references)
    metric = CHRF() if name == "chrf" else BLEU(tokenize="zh" if is_chinese else "13a", force=True)
    return metric.corpus_score(answers, [references]).score


def _f1(common: int, first: int, second: int) -> float:
    return 2 * common / (first + second) if common else 0.0


def _overlap(first: Iterable[Hashable], second: Iterable[Hashable]) -> float:
    ours, theirs = Counter(first), Counter(second)
    return _f1((ours & theirs).total(), ours.total(), theirs.total())


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def _rouge_l(answer: str, reference: str) -> float:
    """The longest common subsequence, with a row of the usual table as the bits of one number."""
    ours, theirs = _words(answer), _words(reference)
    places: Counter[str] = Counter()
    for index, word in enumerate(theirs):
        places[word] |= 1 << index
    row = ones = (1 << len(theirs)) - 1
    for word in ours:
        matches = row & places[word]
        row = ((row + matches) | (row - matches)) & ones
    return _f1(len(theirs) - row.bit_count(), len(ours), len(theirs))


def _line_f1(answer: str, reference: str) -> float:
    ours, theirs = ({line.strip() for line in text.splitlines()} - {""} for text in (answer, reference))
    return _overlap(ours, theirs) if ours or theirs else 1.0


BY_ROW: dict[str, Callable[[str, str], float]] = {
    "exact_match": lambda answer, reference: float(answer.strip() == reference.strip()),
    "f1": _line_f1,
    "rouge1": lambda answer, reference: _overlap(_words(answer), _words(reference)),
    "rouge2": lambda answer, reference: _overlap(pairwise(_words(answer)), pairwise(_words(reference))),
    "rougeL": _rouge_l,
}
