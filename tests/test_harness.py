"""permlm's models in lm-evaluation-harness, beside its own transformers backend."""

import pytest
from checkpoints import language_model
from helpers import close
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import permlm
from permlm.harness import HarnessModel


def asked(*arguments):
    return [Instance("loglikelihood", {}, own, number) for number, own in enumerate(arguments)]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_answers_as_it_does_through_transformers(tmp_path, family):

    model, tokenizer = language_model(tmp_path, family)
    ours = get_model("permlm").create_from_arg_string(f"pretrained={tmp_path}", {"batch_size": 4, "device": "cpu"})
    theirs = HFLM(model, tokenizer=tokenizer, device="cpu")
    context, long = "the cat drinks milk and the", "a long text " * 9
    requests = asked((context, " cat"), (context, " m"), (context + " ", "owl"), ("", "the cat"))
    assert isinstance(ours, HarnessModel)
    for (own, is_greedy), expected in zip(ours.loglikelihood(requests), theirs.loglikelihood(requests), strict=True):
        close(own, expected[0], 1e-3)
        assert is_greedy == expected[1]
    (cut, _), (last, _) = ours.loglikelihood(asked((long, "ends"), (long[-39:], "ends")))
    close(cut, last)
    close(ours.loglikelihood_rolling(asked((context,))), theirs.loglikelihood_rolling(asked((context,))), 1e-3)


def test_a_permutation_model_scores_and_writes_until_a_stop(run):

    model = HarnessModel(permlm.load(run))
    (right, is_greedy), (wrong, is_not) = model.loglikelihood(asked(("The cat", " drinks"), ("The cat", " hunts")))
    assert right > wrong and is_greedy and not is_not
    assert model.generate_until(asked(("The cat", {"until": ["."], "max_gen_toks": 8}))) == [" drinks milk"]
