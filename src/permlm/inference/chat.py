"""A question in the form that an instruction-tuned model was trained on. The model's folder gives the template."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from permlm.engine.engine import Engine
from permlm.errors import FormatError, UnsupportedError
from permlm.messages import arg
from permlm.text.json_tokenizer import JsonTokenizer

_STAND_INS = range(0xF0000, 0xFFFFE)  # a plane of private characters


class Chat:
    def __init__(self, engine: Engine) -> None:
        tokenizer, source = engine.tokenizer, self.template(engine)
        if not (source and isinstance(tokenizer, JsonTokenizer)):
            raise UnsupportedError(f"this model has no chat template, which {arg('chat')} needs")
        self._tokenizer, self._source, self._settings = tokenizer, source, engine.model.tokenizer_config
        markers = sorted(map(tokenizer.piece, tokenizer.special.all), key=len, reverse=True)
        self._markers = re.compile("|".join(map(re.escape, markers)))

    @staticmethod
    def template(engine: Engine) -> str | None:
        source = engine.model.tokenizer_config.get("chat_template")
        if isinstance(source, list):
            source = next((own["template"] for own in source if own["name"] == "default"), None)
        return source if isinstance(engine.tokenizer, JsonTokenizer) else None

    def has_markers(self, text: str) -> bool:
        return any(marker in self._source for marker in self._markers.findall(text))

    def encode(self, question: str, system: str | None) -> list[int]:
        """A special token that the user spells out stays text: a private character holds its place in the template."""
        texts = {"system": system, "user": question}
        taken = set(f"{self._source}{system}{question}")
        free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
        stand_ins = dict(zip(set(self._markers.findall(f"{system} {question}")), free, strict=False))
        messages = [
            {"role": role, "content": self._markers.sub(lambda match: stand_ins[match[0]], text)}
            for role, text in texts.items()
            if text is not None
        ]
        typed, ids = {stand_in: marker for marker, stand_in in stand_ins.items()}, list[int]()
        for part in re.split(f"({'|'.join(typed) or '(?!)'})", self._rendered(messages)):
            if part in typed:
                ids += self._tokenizer.tokenize(typed[part], continues=True).ids
            else:
                ids += self._tokenizer.encode_markup(part)
        return ids

    def _rendered(self, messages: list[dict[str, str]]) -> str:
        tokens = {name: value for name, value in self._settings.items() if name.endswith("_token") and value}
        try:
            given: dict[str, Any] = {"messages": messages, "add_generation_prompt": True, "tools": None}
            return self._template.render(tokens | given)
        except Exception as error:  # a template can raise anything
            raise FormatError(f"the model's chat template failed: {error}") from error

    @cached_property
    def _template(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # a template is a program, by whoever made the model

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        # These tags only mark the answers, for training.
        source = re.sub(r"({%-?\s*)(end)?generation", lambda x: x[1] + ("endif" if x[2] else "if true"), self._source)
        return jinja.from_string(source)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
