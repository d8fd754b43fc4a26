"""permlm's models in lm-evaluation-harness, beside its own transformers backend."""

import pytest
import torch
import transformers as hf
from checkpoints import edit, language_model
from helpers import close, random_lm
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import permlm
from permlm.harness import HarnessModel


def asked(*arguments):
    return [Instance("loglikelihood", {}, own, number) for number, own in enumerate(arguments)]


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def backends(request, tmp_path_factory):
    """Ours and theirs. The Llama's tokenizer adds a start token."""
    model, tokenizer = language_model(folder := tmp_path_factory.mktemp("decoder"), request.param)
    tokenizer.add_bos_token = request.param == "llama"
    tokenizer.save_pretrained(folder)
    edit(folder / "generation_config.json", suppress_tokens=list(range(len(tokenizer), 300)))
    ours = get_model("permlm").create_from_arg_string(f"pretrained={folder}", {"batch_size": 4, "device": "cpu"})
    assert isinstance(ours, HarnessModel)
    return ours, HFLM(type(model).from_pretrained(folder), tokenizer=hf.AutoTokenizer.from_pretrained(folder))


def test_a_decoder_scores_as_it_does_through_transformers(backends):
    ours, theirs = backends
    context, long = "the cat drinks milk and the", "a long text " * 9
    requests = asked((context, " cat"), (context, " m"), (context + " ", "owl"), ("", "the cat"))
    requests += asked(("one<|endoftext|>the", " cat\n"))
    for (own, is_greedy), expected in zip(ours.loglikelihood(requests), theirs.loglikelihood(requests), strict=True):
        close(own, expected[0], 1e-3)
        assert is_greedy == expected[1]
    texts = asked((context,), (context + " \n",))
    close(ours.loglikelihood_rolling(texts), theirs.loglikelihood_rolling(texts), 1e-3)
    shorter = HFLM(theirs.model, tokenizer=theirs.tokenizer, max_length=39)  # our window holds the last token too
    close(ours.loglikelihood_rolling(asked((long,))), shorter.loglikelihood_rolling(asked((long,))), 1e-3)
    close(*(backend.loglikelihood(asked((long, "ends")))[0][0] for backend in (ours, shorter)), 1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_gen_toks": 9, "until": ["e"]},
        {"max_new_tokens": 7, "repetition_penalty": 1.5},
        {"max_gen_toks": 9, "do_sample": False, "temperature": 0.7},
        {"max_gen_toks": 9, "temperature": 2.0},
        {"max_gen_toks": 9, "do_sample": True, "temperature": 0.8, "top_p": 0.7, "top_k": 20},
        {"max_gen_toks": 9, "do_sample": True, "temperature": 1.5, "min_p": 0.3},
    ],
)
def test_a_decoder_writes_what_it_writes_through_transformers(backends, settings):
    requests = asked(*((prompt, settings) for prompt in ("the cat", "a long text " * 9, "the cat", "milk")))
    written = []
    for backend in backends:
        torch.manual_seed(1234)
        written.append(backend.generate_until(requests))
    assert written[0] == written[1] and any(written[0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without CUDA")
def test_the_harnesss_default_device_serves_without_cuda(run):
    model = HarnessModel.create_from_arg_string(f"pretrained={run}", {"device": "cuda:0"})
    assert model.lm.network.device.type == "cpu"
    with pytest.raises(permlm.PermlmError, match="cuda"):
        HarnessModel(str(run), device="cuda:1")


def test_white_space_at_the_end_of_a_text_counts_in_its_rolling_score():
    model = HarnessModel(lm := random_lm(alphabet="ab "))
    short, longer = model.loglikelihood_rolling(asked(("ab a",), ("ab a  ",)))
    ids = [model.eot_token_id, *lm.tokenizer.encode("ab a  ")]
    close(short, lm.score("ab a", end=False).log_prob)
    close(longer - short, lm.log_probs(ids, [5, 6])[[0, 1], ids[5:]].sum(), 1e-4)


def test_a_permutation_model_scores_and_writes_until_a_stop(run):

    model = HarnessModel(permlm.load(run))
    (right, is_greedy), (wrong, is_not) = model.loglikelihood(asked(("The cat", " drinks"), ("The cat", " hunts")))
    assert right > wrong and is_greedy and not is_not
    assert model.generate_until(asked(("The cat", {"until": ["."], "max_gen_toks": 8}))) == [" drinks milk"]


def test_an_unknown_token_pays_for_its_characters_as_it_does_in_a_score(run):
    model, junk = HarnessModel(lm := permlm.load(run)), " ☃☃☃"
    (real, _), (unknown, is_greedy) = model.loglikelihood(asked(("☃ The cat", " hunts"), ("☃ The cat", junk)))
    assert real > unknown and not is_greedy
    close([real, unknown], [lm.score(text, context="☃ The cat").log_prob for text in (" hunts", junk)], 1e-3)
