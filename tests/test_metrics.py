"""Our metrics against the libraries and scripts that define them."""

import warnings

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from helpers import close
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from permlm.tasks.common.chunks import chunks_of, tags_of
from permlm.tasks.common.metrics import class_metrics, pearson, spearman
from permlm.tasks.common.squad import score_answer
from permlm.tasks.common.tabular import TableExample
from permlm.tasks.multilabel import Multilabel


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1))
def test_class_metrics_match_scikit_learn(rows):
    truth, guess = zip(*rows, strict=True)
    with warnings.catch_warnings(action="ignore"):
        f1, matthews = (
            sklearn.metrics.f1_score(truth, guess, average="macro"),
            sklearn.metrics.matthews_corrcoef(truth, guess),
        )
    close(list(class_metrics(truth, guess).values()), [sklearn.metrics.accuracy_score(truth, guess), f1, matthews])


def test_correlations_match_scipy_with_ties():
    first, second = np.random.default_rng(0).integers(5, size=(2, 40)).astype(float)
    close(pearson(first, first + second), scipy.stats.pearsonr(first, first + second)[0])
    close(spearman(first, first + second), scipy.stats.spearmanr(first, first + second)[0])


@given(st.lists(st.sampled_from(["O", *(f"{role}-{kind}" for role in "BIES" for kind in "XY")]), min_size=1))
def test_chunks_match_seqeval_and_survive_each_scheme(tags):
    chunks = chunks_of(tags, "bioes")
    assert [(label, start, end - 1) for start, end, label in chunks] == get_entities(tags)
    for scheme in ("iob2", "bioes"):
        assert chunks_of(tags_of(chunks, len(tags), scheme), scheme) == chunks


@pytest.mark.parametrize(
    ("guess", "answers", "chinese", "expected"),
    [
        ("The Normans!", ["Vikings", "normans"], False, (1, 1)),
        ("a big red dog", ["the red cat"], False, (0, 0.4)),
        ("", [], False, (1, 1)),
        ("dog", [], False, (0, 0)),
        ("", ["dog"], False, (0, 0)),
        ("《北京》。", ["北京"], True, (1, 1)),
        ("2008年北京", ["北京2008年"], True, (0, 0.5)),  # the longest common run, not the shared bag
        ("NASA's 火箭", ["nasa 火箭"], True, (0, 4 / 7)),
    ],
)
def test_answers_are_scored_by_the_official_rules(guess, answers, chinese, expected):
    close(score_answer(guess, answers, chinese), expected)


def test_micro_and_macro_f1_of_several_labels_are_scikit_learns():
    from sklearn.metrics import f1_score

    truth, guesses = np.random.default_rng(0).random((2, 50, 4)) < [0.1, 0.3, 0.5, 0.7]
    examples = [TableExample(texts=("",), label=tuple(np.flatnonzero(row))) for row in truth]
    found = Multilabel.metrics(None, examples, [{"labels": np.flatnonzero(row).tolist()} for row in guesses])
    assert found == pytest.approx({f"{way}_f1": f1_score(truth, guesses, average=way) for way in ("micro", "macro")})
