"""Any permlm model in EleutherAI's lm-evaluation-harness. It needs the `lm-eval` extra.

    python -m permlm.harness --model permlm --model_args pretrained=english --tasks lambada_openai

From Python, `lm_eval.simple_evaluate(HarnessModel("english"), tasks=[...])` does the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from permlm.api import LanguageModel, load
from permlm.errors import import_extra
from permlm.inference.requests import ScoringRequest, score_requests
from permlm.inference.words import LOG_PROB, RANK, TokenMeasures
from permlm.runtime.windows import closing, opening, window_of

_TemplateLM: Any = import_extra("lm_eval.api.model", "lm-eval").TemplateLM
_MOST_GENERATED = 256  # tokens, as in the harness's own models


@import_extra("lm_eval.api.registry", "lm-eval").register_model("permlm")
class HarnessModel(_TemplateLM):
    def __init__(
        self, pretrained: str | LanguageModel, batch_size: Any = None, max_batch_size: Any = None, **options: Any
    ) -> None:
        """`options` are those of `permlm.load`. permlm chooses its own batches."""
        super().__init__()
        given = {name: value for name, value in options.items() if value is not None}
        self.lm = pretrained if isinstance(pretrained, LanguageModel) else load(pretrained, **given)

    @property
    def eot_token_id(self) -> int:
        """What the harness gives as the context of a text that has none."""
        return (opening(self.lm._model) or [self.lm.tokenizer.special.document_end])[0]

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        return self.lm.tokenizer.encode(string)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        totals, is_greedy = np.zeros(len(requests)), np.ones(len(requests), dtype=bool)
        asked = ((index, self._request(*ids)) for index, (_, *ids) in enumerate(requests) if ids[1])
        for index, _order, measures in score_requests(self.lm._model, asked, TokenMeasures(self.lm._model, False)):
            totals[index] += measures[:, LOG_PROB].sum()
            is_greedy[index] &= (measures[:, RANK] == 1).all()
        return list(zip(totals.tolist(), is_greedy.tolist(), strict=True))

    def _request(self, context: list[int], continuation: list[int]) -> ScoringRequest:
        """As in the harness's transformers backend, a decoder gets a start token only if its tokenizer adds one."""
        model = self.lm._model
        is_bare = not model.objective.sees_right and model.tokenizer.special.layout == "decoder"
        before = [] if is_bare and not model.tokenizer.templates.before else opening(model)
        after = [] if model.objective.autoregressive else closing(model)
        context = context[len(before) :] if context[: len(before)] == before else context
        room = max(1, window_of(model) - len(before + continuation + after))
        known = before + context[-room:]
        ids = np.array(known + continuation + after)
        return ScoringRequest(ids, len(known) + np.arange(len(continuation)), n_shared=len(known))

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        scores: Any = self.lm.score([request.args[0] for request in requests])
        return [score.log_prob for score in scores]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        return [self._generate(*request.args) for request in requests]

    def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        until, text = settings.get("until") or [], ""
        stops = list(filter(None, [until] if isinstance(until, str) else until))
        names = ("temperature", "top_k", "top_p") if settings.get("do_sample") else ()
        sampling = {name: settings[name] for name in names if name in settings}
        for piece in self.lm.stream(prompt, settings.get("max_gen_toks", _MOST_GENERATED), min_tokens=0, **sampling):
            text += piece
            if ends := [text.index(stop) for stop in stops if stop in text]:
                return text[: min(ends)]
        return text


if __name__ == "__main__":
    import_extra("lm_eval.__main__", "lm-eval").cli_evaluate()
