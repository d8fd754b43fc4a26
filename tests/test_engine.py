"""What the engine promises every job: batches across texts, any number of threads, and cancelling."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import close, letters, random_lm
from torch import nn

import permlm
from permlm.inference.correction import alphabetic

GAPS = ["ab<mask>c", "<mask:1-3>dd", "abcab<mask:2>e<mask>", "e<mask:?>a", "a<mask>" + letters(150) + "<mask:2>"]
HAN = "他她在再的"  # which correct can mistake for each other
JOBS = {
    "score": lambda lm, text: [lm.score(text, method).log_prob for method in ("forward", "backward")],
    "fill": lambda lm, text: [filling.log_prob for filling in lm.fill(f"{text}<mask:1-2>的")],
    "generate": lambda lm, text: lm.tokenizer.encode(lm.generate(text, 8, seed=1, min_tokens=8)),
    "embed": lambda lm, text: lm.embed(text).tolist(),
    "correct": lambda lm, text: [edit.gain for edit in lm.correct(text, caution=-10).edits],
}


def chinese(length, seed):
    return letters(length, seed).translate(str.maketrans("abcde", HAN))


def passes_of(lm, on_pass=lambda: None):
    """Gets an entry for each pass through the network."""
    passes = []
    lm.network.embeddings.register_forward_hook(lambda *_: passes.append(on_pass()))
    return passes


@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
@pytest.mark.parametrize(
    "options", [{}, {"samples": 3, "seed": 1}, {"require": "e", "ban": "b"}, {"candidates": ["a", "bc"]}], ids=str
)
def test_texts_that_are_filled_together_get_the_fillings_that_each_gets_alone(objective, options):
    lm, options = random_lm(objective, text_end=8), options | ({"rank": "text"} if objective == "clm" else {})
    texts = [text for text in GAPS if text.count("<") == 1 or "candidates" not in options]
    for text, together in zip(texts, lm.fill(texts, **options), strict=True):
        alone = lm.fill(text, **options)
        assert [x.text for x in together] == [x.text for x in alone]
        close([x.log_prob for x in together], [x.log_prob for x in alone], 1e-4)


@pytest.mark.parametrize(("gap", "n_passes"), [("<mask>", 1), ("<mask:3>", 3)])
def test_many_short_texts_are_filled_in_the_passes_that_one_takes(gap, n_passes):
    lm = random_lm()
    passes = passes_of(lm)
    assert len(lm.fill([f"{letters(4 + n % 3, n)}{gap}a" for n in range(12)])) == 12 and len(passes) == n_passes


def test_correct_indexes_the_vocabulary_once(run, monkeypatch):
    lm, built, build = permlm.load(run), [], alphabetic._whole_words
    monkeypatch.setattr(alphabetic, "_whole_words", lambda engine: built.append(engine) or build(engine))
    lm.correct("Kočka pije mléko ráno."), lm.correct("Sova loví myši večer.")
    assert len(built) == 1


@pytest.mark.parametrize("job", JOBS)
def test_threads_share_a_model_that_is_in_training_mode(kernel, job):
    lm = random_lm(alphabet=HAN, text_end=8, dropout=0.5)
    texts = [chinese(3 + n, n) for n in range(12)]
    expected = [JOBS[job](lm, text) for text in texts]
    lm.network.train()
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda text: JOBS[job](lm, text), texts))
    assert found == expected and any(expected) and all(module.training for module in lm.network.modules())


def test_a_call_and_a_training_step_overlap_and_each_keeps_its_own_mode():
    lm, batch = random_lm(dropout=0.5), permlm.Batch(torch.tensor([[9, 10, 11]]))
    layer = lm.network.layers[-1]
    layer.contract = nn.Sequential(nn.Dropout(0.5), layer.contract).eval()  # as an adapter library might add
    expected, steps = lm.score("abc").log_prob, []

    def train_meanwhile():
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as other:
                steps.extend(other.submit(lm.network, batch).result().content for _ in range(2))

    lm.network.train()
    passes_of(lm, train_meanwhile)
    close(lm.score("abc").log_prob, expected)
    assert steps[0].requires_grad and not torch.equal(*steps)


@pytest.mark.parametrize("job", JOBS)
def test_a_cancelled_call_runs_no_further_pass_and_leaves_the_model_whole(job):
    lm, text, stop = random_lm(alphabet=HAN, text_end=8), chinese(300, 0), threading.Event()
    expected = JOBS[job](random_lm(alphabet=HAN, text_end=8), text)
    passes = passes_of(lm, stop.set)
    with pytest.raises(permlm.CancelledError), permlm.cancel_on(stop):
        JOBS[job](lm, text)
    assert len(passes) == 1 and JOBS[job](lm, text) == expected


def test_cancelling_reaches_only_the_calls_of_its_own_block():
    lm, stop = random_lm(), threading.Event()
    stop.set()
    with permlm.cancel_on(stop), ThreadPoolExecutor(1) as other:
        assert other.submit(lm.score, "abc").result().n_tokens == 3
