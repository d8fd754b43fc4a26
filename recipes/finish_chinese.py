"""Give `chinese` its tokenizer, and calibrate its end token. Run it after recipes/ready_model.py; it takes minutes.

    python recipes/finish_chinese.py corpus-zh/train-*.txt

The base's tokenizer has no capitals, curly quotes or dashes, so ours reads them as the nearest forms that it has.

A masked model never has to predict [SEP], and a short conversion does not make up for that. So the adapters of the last
feed-forward block learn to end a text after a sentence, as often as the corpus's paragraphs end there. For every other
prediction, their labels are the model's own.
"""

import argparse
import math
import random
from pathlib import Path

import numpy as np
import regex
import torch
import torch.nn.functional as F
from tokenizers import Regex, Tokenizer, normalizers

from permlm.engine.batching import by_length
from permlm.engine.requests import ScoringRequest
from permlm.engine.scoring import batch_of
from permlm.formats.loading import load_model, load_tokenizer, load_unmerged
from permlm.formats.tensors import read_tensors, write_tensors
from permlm.model.adapters import is_adapter
from permlm.model.batch import padding_mask
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.training.adapters import adapt

FOLDER = Path(__file__).parent.parent / "src" / "permlm" / "ready" / "chinese"
NEAREST = {r"(?<=[A-Za-z])’(?=[A-Za-z])": "'", "“": "「", "”": "」", "‘": "『", "’": "』"}
NEAREST |= {"[—―]": "─", "[‐‑‒–]": "-", "…": "⋯"}
SENTENCE_END = regex.compile(r"[。！？!?]+[”」’』）]*")
N_TEXTS, LONGEST, GAP_SHARE = 1600, 48, 0.2
STEPS, BATCH, ENDS_IN_A_BATCH, LR, END_WEIGHT = 800, 192, 32, 1e-3, 0.02


def write_tokenizer():
    backend = Tokenizer.from_str(load_tokenizer("google-bert/bert-base-chinese").serialised().decode())
    steps = [normalizers.Replace(Regex(typed), known) for typed, known in NEAREST.items()]
    backend.normalizer = normalizers.Sequence([*steps, normalizers.BertNormalizer(lowercase=True)])
    JsonTokenizer(backend.to_str().encode()).save(FOLDER)


def short_texts(paragraphs, rng):
    """Whole sentences, or their last clauses. Some get a question or exclamation mark, as few in the corpus do."""
    while True:
        paragraph = rng.choice(paragraphs)
        if ends := [match.end() for match in SENTENCE_END.finditer(paragraph)]:
            end = rng.choice(ends)
            starts = [0, *ends, *(match.end() for match in regex.finditer("，", paragraph))]
            if starts := [start for start in starts if 3 < end - start <= LONGEST]:
                text = paragraph[rng.choice(starts) : end]
                yield regex.sub("。$", rng.choice("？！？！?!"), text) if rng.random() < 0.3 else text


def examples(model, texts, rng):
    """What the last feed-forward block gets at each target, and whether a sentence ends before that target."""
    requests, follows_sentence = [], []
    for text in texts:
        ids, offsets = model.tokenizer.tokenize(text)
        whole = np.array([model.tokenizer.special.cls, *ids, model.pretraining.text_end])
        if rng.random() < GAP_SHARE:
            order = rng.sample(range(1, len(ids) + 1), len(ids) // 4 + 1)
            follows_sentence.append([False] * len(order))
        else:
            order, ends = range(1, len(whole)), {match.end() for match in SENTENCE_END.finditer(text)}
            follows_sentence.append([False, *(end in ends for _, end in offsets)])
        requests.append(ScoringRequest(whole, np.array(order)))
    seen, inputs, flags = [], [], []
    model.network.layers[-1].expand.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    for chosen in by_length([len(request.ids) for request in requests]):
        with torch.no_grad():
            model.target_states(batch_of(model, [requests[index] for index in chosen]))
        inputs.append(seen.pop()[padding_mask([requests[index].order for index in chosen])])
        flags += [flag for index in chosen for flag in follows_sentence[index]]
    return torch.cat(inputs), torch.tensor(flags)


def calibrated(inputs_PD, follows_sentence_P, end_share):
    """The adapters that have been trained."""
    start = load_unmerged("chinese", None, 16, FOLDER, None)
    adapt(model := start.model, start, 16)
    network, layer, end = model.network.eval(), model.network.layers[-1], model.pretraining.text_end
    network.requires_grad_(False)
    for block in (layer.expand, layer.contract):
        for name, weight in block.named_parameters(prefix="block"):
            weight.requires_grad_(is_adapter(name))

    def states(x_PD):
        return layer.add_and_norm(x_PD, layer.feed_forward(x_PD), layer.output_norm)

    def predictions(states_PD):
        """The log-odds of the end, and the log-probabilities of the other tokens given that the text goes on."""
        logits_PV = network.logits(states_PD)
        others_PV = logits_PV.index_fill(1, torch.tensor([end]), -1e4)
        return logits_PV[:, end] - others_PV.logsumexp(1), others_PV.log_softmax(1)

    with torch.no_grad():
        before_PD = torch.cat([states(part) for part in inputs_PD.split(1024)])
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], LR)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LR, total_steps=STEPS, pct_start=0.05)
    ends = follows_sentence_P.nonzero()[:, 0]
    for step in range(STEPS):
        rows = torch.cat([torch.randint(len(inputs_PD), [BATCH]), ends[torch.randint(len(ends), [ENDS_IN_A_BATCH])]])
        with torch.no_grad():
            odds_P, labels_PV = predictions(before_PD[rows])
        odds_P = odds_P.masked_fill(follows_sentence_P[rows], math.log(end_share / (1 - end_share)))
        own_P, log_probs_PV = predictions(states(inputs_PD[rows]))
        # Cross entropy would not care whether an end inside a sentence costs 8 nats or 14. Squared log-odds do.
        drift = F.kl_div(log_probs_PV, labels_PV, reduction="batchmean", log_target=True)
        error = F.mse_loss(own_P, odds_P)
        (drift + END_WEIGHT * error).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        if step % 50 == 0 or step == STEPS - 1:
            print(f"step {step}: other tokens' KL {drift:.4f}, end's error {error.sqrt():.2f} nats", flush=True)
    return model.trained_weights()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+", type=Path)
    lines = (line for path in parser.parse_args().corpus for line in path.read_text(encoding="utf-8").splitlines())
    paragraphs, rng = [line for line in lines if SENTENCE_END.search(line)], random.Random(0)
    end_share = len(paragraphs) / sum(len(SENTENCE_END.findall(paragraph)) for paragraph in paragraphs)
    print(f"{end_share:.0%} of the sentences end their paragraph", flush=True)
    write_tokenizer()
    torch.manual_seed(0)
    texts = [text for text, _ in zip(short_texts(paragraphs, rng), range(N_TEXTS), strict=False)]
    trained = calibrated(*examples(load_model("chinese").place(torch.device("cpu")), texts, rng), end_share)
    path = FOLDER / "adapter.safetensors"
    write_tensors(path, read_tensors(path) | {name: x.half() for name, x in trained.items()}, checked=True)


if __name__ == "__main__":
    main()
