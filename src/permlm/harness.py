"""Any permlm model in EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra.

    python -m permlm.harness --model permlm --model_args pretrained=english --tasks lambada_openai

From Python, `lm_eval.simple_evaluate(HarnessModel("english"), tasks=[...])` does the same.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from permlm.api import LanguageModel, load
from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest
from permlm.errors import import_extra
from permlm.inference.generate import Generator
from permlm.inference.sampling import Sampling
from permlm.inference.words import LOG_PROB, RANK, TokenMeasures
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.unknown import spelling_log_probs

_TemplateLM: Any = import_extra("lm_eval.api.model", "lm-eval").TemplateLM
_utils: Any = import_extra("lm_eval.models.utils", "lm-eval")
_rolling: Any = import_extra("lm_eval.utils", "lm-eval")
_DEFAULT_DEVICE = "cuda:0"  # which the harness passes on any machine
_TOP_K = 50  # transformers' default
_MOST_GENERATED = 256  # tokens, as in the harness's own models


class _TorchSampling(Sampling):
    """It draws as transformers does, from the generator that the harness seeds."""

    def draw(self, weights_V: Tensor, rng: np.random.Generator) -> int:
        return int(torch.multinomial(weights_V.float()[None], 1))


@import_extra("lm_eval.api.registry", "lm-eval").register_model("permlm")
class HarnessModel(_TemplateLM):
    def __init__(
        self, pretrained: str | LanguageModel, batch_size: Any = None, max_batch_size: Any = None, **options: Any
    ) -> None:
        """`options` are those of `permlm.load`. permlm chooses its own batches."""
        super().__init__()
        given = {name: value for name, value in options.items() if value is not None}
        if given.get("device") == _DEFAULT_DEVICE and not torch.cuda.is_available():
            del given["device"]
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **given)
        self._engine, self._abilities = self.lm._engine, self.lm._engine.abilities
        # An untouched decoder gets the very tokens that the harness's transformers backend would give it.
        self._is_bare = not self._abilities.fills_gaps and self.lm.tokenizer.special.layout == "decoder"

    @property
    def eot_token_id(self) -> int:
        """What the harness gives as the context of a text that has none."""
        return (self._abilities.opening or [self.lm.tokenizer.special.document_end])[0]

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        tokenizer = self.lm.tokenizer
        if self._is_bare and isinstance(tokenizer, JsonTokenizer):
            return tokenizer.encode_markup(string)
        return tokenizer.encode(string)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Where a token would span both, each is encoded alone. The harness's own rule leaves that token unscored."""
        body = context.rstrip()  # its last spaces go with the continuation
        whole, known = self.tok_encode(context + continuation), self.tok_encode(body)
        scored = whole[len(known) :]
        if whole[: len(known)] != known:
            scored = self.lm.tokenizer.tokenize(context[len(body) :] + continuation, continues=True).ids
        if self._is_bare and known[:1] != [self.eot_token_id]:
            known = self.lm.tokenizer.templates.before + known
        return known or [self.eot_token_id], scored

    def loglikelihood(self, requests: Sequence[Any], **options: Any) -> list[tuple[float, bool]]:
        charges = [self._spelling(*request.args[:2]) for request in requests]
        found = zip(super().loglikelihood(requests, **options), charges, strict=True)
        return [(log_prob + charge, is_greedy and not charge) for (log_prob, is_greedy), charge in found]

    def _spelling(self, context: str, continuation: str) -> float:
        """What the continuation's unknown tokens pay for their characters, as they do in `score`."""
        tokenizer = self.lm.tokenizer
        if tokenizer.special.unknown is None:
            return 0.0
        tokens = tokenizer.tokenize(text := context + continuation)
        charges = zip(spelling_log_probs(tokenizer, text, tokens), tokens.offsets, strict=True)
        return sum(charge for charge, (_, end) in charges if end > len(context))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        totals, is_greedy = np.zeros(len(requests)), np.ones(len(requests), dtype=bool)
        asked = ((index, self._request(*ids)) for index, (_, *ids) in enumerate(requests) if ids[1])
        for index, _order, measures in self._engine.score(asked, TokenMeasures(self._engine, False)):
            totals[index] += measures[:, LOG_PROB].sum()
            is_greedy[index] &= (measures[:, RANK] == 1).all()
        return list(zip(totals.tolist(), is_greedy.tolist(), strict=True))

    def _request(self, context: list[int], continuation: list[int]) -> ScoringRequest:
        before, after = [] if self._is_bare else self._abilities.opening, self._abilities.open_closing
        context = context[len(before) :] if context[: len(before)] == before else context
        room = max(1, self._abilities.window - len(before + continuation + after))
        known = before + context[-room:]
        ids = np.array(known + continuation + after)
        return ScoringRequest(ids, len(known) + np.arange(len(continuation)), n_shared=len(known))

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        """Of every character of each text, white space included, and of no end token."""
        texts = [request.args[0] for request in requests]
        if self._is_bare:
            return [self._total(self._windows(text)) + self._spelling("", text) for text in texts]
        scores: Any = self.lm.score([text.rstrip() for text in texts], end=False)
        return [
            score.log_prob + self._total(self._last_spaces(text)) for text, score in zip(texts, scores, strict=True)
        ]

    def _total(self, pairs: Iterable[tuple[list[int], list[int]]]) -> float:
        return sum(log_prob for log_prob, _ in self._loglikelihood_tokens([(None, *pair) for pair in pairs]))

    def _windows(self, text: str) -> Iterable[tuple[list[int], list[int]]]:
        """As in the transformers backend, they do not overlap. Each starts with one token of context."""
        size = self._abilities.window - 1
        windows = _rolling.get_rolling_token_windows(self._with_added_tokens(text), self.eot_token_id, size, 1)
        return map(_rolling.make_disjoint_window, windows)

    def _last_spaces(self, text: str) -> Iterable[tuple[list[int], list[int]]]:
        """The white space at the end of a text, which `score` leaves out, after the tokens before it."""
        body, size = text.rstrip(), self._abilities.window // 2
        if body != text:
            context = [self.eot_token_id, *self.tok_encode(body)]
            spaces = self.lm.tokenizer.tokenize(text[len(body) :], continues=True).ids
            yield from ((context + spaces[:n], spaces[n : n + size]) for n in range(0, len(spaces), size))

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        """In the order in which the transformers backend takes them, so that a seed gives the same texts."""
        ordered = _utils.Collator(
            [request.args for request in requests],
            sort_fn=lambda asked: (-len(self.tok_encode(asked[0])), asked[0]),
            group_by="gen_kwargs",
            group_fn=lambda asked: asked[1],
        )
        return ordered.get_original([self._generate(*asked) for [asked] in ordered.get_batched(n=1)])

    def _generate(self, prompt: str, asked: dict[str, Any]) -> str:
        model, settings = self.lm._model, _utils.normalize_gen_kwargs(asked, _MOST_GENERATED)
        stops, max_tokens = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        ids = self._with_added_tokens(prompt) or [self.eot_token_id]
        ids = ids[-room:] if (room := self._abilities.window - max_tokens) > 0 else ids
        if total := settings.pop("max_length", None):
            max_tokens = max(0, total - len(ids))
        temperature = float(settings.pop("temperature", 0)) if settings["do_sample"] else 0
        engine = Engine(replace(model, generation_config={"top_k": _TOP_K} | model.generation_config | settings))
        writer = Generator(engine, _TorchSampling(temperature), max_tokens, min_tokens=0, text_only=not self._is_bare)
        texts = map(self._decoded, writer.tokens_after(ids)) if self._is_bare else accumulate(writer.stream(prompt))
        text = ""
        for text in texts:
            if any(stop in text for stop in stops):
                break
        return _utils.postprocess_generated_text(text, stops, None)

    def _with_added_tokens(self, text: str) -> list[int]:
        """With what the tokenizer puts around a text, unless the text spells out its start token."""
        tokenizer, ids = self.lm.tokenizer, self.tok_encode(text)
        if ids[:1] == [tokenizer.special.cls]:
            return ids
        return tokenizer.templates.before + ids + tokenizer.templates.after

    def _decoded(self, ids: list[int]) -> str:
        tokenizer = self.lm.tokenizer
        return tokenizer.decode(n for n in ids if n < tokenizer.vocab_size and n not in tokenizer.special.all)


if __name__ == "__main__":
    import_extra("lm_eval.__main__", "lm-eval").cli_evaluate()
