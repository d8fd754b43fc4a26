"""LanguageTool's HTTP API, version 2, so that editors and add-ons that take a custom server get our proofreading."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import parse_qsl

import regex
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

import permlm
from permlm.messages import excerpt
from permlm.server.limits import MAX_CHARACTERS, check_size
from permlm.server.models import Models, language_of
from permlm.server.replies import Refusal, reply

_LANGUAGES = {
    "en-US": "English (US)",
    "en-GB": "English (GB)",
    "en-AU": "English (Australian)",
    "en-CA": "English (Canadian)",
    "en-NZ": "English (New Zealand)",
    "en-ZA": "English (South African)",
    "en": "English",
    "zh-CN": "Chinese",
}
_CODES = {code.lower(): code for code in _LANGUAGES} | {"zh": "zh-CN"}
# Browser add-ons and editors send these. They name the client, or concern rules and languages that we do not have.
_WITHOUT_EFFECT = {"apiKey", "username", "useragent", "instanceId", "textSessionId", "v", "c", "abtest"}
_WITHOUT_EFFECT |= {
    "motherTongue",
    "preferredLanguages",
    "noopLanguages",
    "enableHiddenRules",
    "allowIncompleteResults",
}
_CONTEXT_CHARACTERS, _SENTENCE_CHARACTERS = 40, 500
_SENTENCE_END = regex.compile(r"[.!?]\s|[。！？\n]")
_WORD_AFTER, _WORD_BEFORE = regex.compile(r"\p{Han}|\w+|.", regex.S), regex.compile(r"(?r)\p{Han}|\w+|.", regex.S)


class Check(BaseModel):
    model_config = ConfigDict(extra="forbid")

    language: str = Field(examples=["en-US"], description="A code from /v2/languages, or auto.")
    text: str | None = None
    data: str | None = Field(None, description='JSON with "text", or with an "annotation" list of text and markup.')
    preferredVariants: str = ""
    enabledRules: str = ""
    disabledRules: str = ""
    enabledCategories: str = ""
    disabledCategories: str = ""
    enabledOnly: bool = False
    level: Literal["default", "picky"] = "default"
    mode: Literal["all", "allButTextLevelOnly", "textLevelOnly"] = "all"

    def wants(self, rule: dict[str, Any]) -> bool:
        def named(rules: str, categories: str) -> tuple[bool, bool]:
            return rule["id"] in rules.split(","), rule["category"]["id"] in categories.split(",")

        rule_on, category_on = named(self.enabledRules, self.enabledCategories)
        rule_off, category_off = named(self.disabledRules, self.disabledCategories)
        return not rule_off and (rule_on or (not category_off and (category_on or not self.enabledOnly)))


class _Part(BaseModel):
    model_config = ConfigDict(strict=True)

    text: str | None = None
    markup: str | None = None
    interpretAs: str | None = None


class _Data(BaseModel):
    model_config = ConfigDict(strict=True)

    text: str | None = None
    annotation: Annotated[list[_Part], Field(fail_fast=True)] | None = None


class _Document(NamedTuple):
    source: str  # with its markup
    prose: str  # what is read
    places: list[int | None]  # of each character of the prose in the source; None if it only stands for markup

    @classmethod
    def of(cls, check: Check) -> "_Document":
        try:
            data = _Data(text=check.text) if check.data is None else _Data.model_validate_json(check.data)
        except ValidationError as error:
            raise Refusal(400, f"'data' cannot be read: {error.errors()[0]['msg']}") from None
        if (data.text is None) == (data.annotation is None) or None not in (check.text, check.data):
            raise Refusal(400, "give either 'text', or 'data' with either a 'text' or an 'annotation' key")
        source, prose, places, length = [], [], list[int | None](), 0
        for part in [_Part(text=data.text)] if data.annotation is None else data.annotation:
            if (part.text is None) == (part.markup is None) or None not in (part.text, part.interpretAs):
                raise Refusal(
                    400, "each entry of 'annotation' has either 'text', or 'markup' and perhaps 'interpretAs'"
                )
            source.append(part.text or part.markup or "")
            prose.append(part.text or part.interpretAs or "")
            places += range(length, length + len(part.text)) if part.text else [None] * len(prose[-1])
            length += len(source[-1])
        check_size(1, len(places), is_search=False)
        return cls("".join(source), "".join(prose), places)

    def span(self, start: int, end: int) -> tuple[int, int] | None:
        """Where some prose stands in the source, unless replacing it would damage markup."""
        first = self.places[start] if 0 <= start < end <= len(self.places) else None
        if first is None or self.places[start:end] != list(range(first, first + end - start)):
            return None
        return first, first + end - start


def _matches(document: _Document, correction: Any) -> Iterator[dict[str, Any]]:
    source, prose = document.source, document.prose
    units = [0, *accumulate(1 + (character > "\uffff") for character in source)]  # offsets count UTF-16 units
    findings = [(edit, True) for edit in correction.edits] + [(edit, False) for edit in correction.suggestions]
    for edit, is_sure in sorted(findings, key=lambda finding: finding[0].start):
        shown = [(edit.start, edit.end)]
        if edit.start == edit.end:  # a client can only underline text, so an insertion takes in a word beside it
            beside = _WORD_AFTER.match(prose, edit.start), _WORD_BEFORE.match(prose, 0, edit.start)
            shown = sorted((word.span() for word in beside if word), key=lambda x: not prose[x[0]].isalnum())
        for start, end in shown:
            if span := document.span(start, end):
                before, after = prose[start : edit.start], prose[edit.end : end]
                news = [
                    before + new + after for new in dict.fromkeys([edit.new, *edit.alternatives]) if new != edit.old
                ]
                left, right = max(0, span[0] - _CONTEXT_CHARACTERS), span[1] + _CONTEXT_CHARACTERS
                place = {"offset": units[span[0]], "length": units[span[1]] - units[span[0]]}
                context = {"text": re.sub(r"\s", " ", source[left:right]), "offset": units[span[0]] - units[left]}
                yield (
                    place
                    | _described(edit.kind, news, is_sure)
                    | {
                        "context": place | context,
                        "sentence": _sentence(prose, start, end),
                    }
                )
                break


def _described(kind: str, replacements: list[str], is_sure: bool) -> dict[str, Any]:
    title, is_spelling = kind.capitalize(), kind in ("spelling", "unknown word")
    advice = "check this word" if not replacements else f"write “{replacements[0].strip()}”"
    advice = "remove this" if replacements and not replacements[0].strip() else advice
    category = "SUGGESTIONS" if not is_sure else "TYPOS" if is_spelling else "GRAMMAR"
    return {
        "message": f"{title}: {'' if is_sure else 'perhaps '}{advice}.",
        "shortMessage": title,
        "replacements": [{"value": new} for new in replacements],
        "type": {"typeName": "UnknownWord" if is_spelling else "Other" if is_sure else "Hint"},
        "rule": {
            "id": f"PERMLM_{re.sub('[^A-Z]+', '_', kind.upper())}_RULE",
            "description": title,
            "issueType": "misspelling" if is_spelling else "grammar",
            "category": {"id": category, "name": category.capitalize()},
        },
        "ignoreForIncompleteSentence": not is_spelling,
        "contextForSureMatch": 0 if is_spelling else -1,
    }


def _sentence(prose: str, start: int, end: int) -> str:
    before, after = prose[max(0, start - _SENTENCE_CHARACTERS) : start], prose[end : end + _SENTENCE_CHARACTERS]
    stop = _SENTENCE_END.search(after)
    return (_SENTENCE_END.split(before)[-1] + prose[start:end] + after[: stop.end() if stop else None]).strip()


async def _read(request: Request) -> Check:
    """LanguageTool takes fields from the address and from a form alike."""
    if request.headers.get("content-type", "").startswith(("application/json", "multipart/")):
        raise Refusal(415, "send the fields as a form of the type application/x-www-form-urlencoded")
    try:
        form = (request.scope["query_string"] + b"&" + await request.body()).decode()
        fields = parse_qsl(form, keep_blank_values=True, errors="strict", max_num_fields=100)
    except ValueError as error:
        raise Refusal(400, "the form must be in UTF-8, and have at most 100 fields") from error
    try:
        given = {name: value for name, value in fields if name not in _WITHOUT_EFFECT and (value or name == "text")}
        return Check.model_validate(given)
    except ValidationError as error:
        raise RequestValidationError([x | {"loc": ("body", *x["loc"])} for x in error.errors()]) from None


def routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["LanguageTool"])
    checkers = {language: served for served in reversed(models.able("correct")) for language in served.languages}
    form = {"requestBody": {"content": {"application/x-www-form-urlencoded": {"schema": Check.model_json_schema()}}}}

    @router.get("/languages")
    async def languages() -> list[dict[str, str]]:
        """Those that a started model can proofread."""
        return [{"name": name, "code": x[:2], "longCode": x} for x, name in _LANGUAGES.items() if x[:2] in checkers]

    @router.get("/maxtextlength", response_class=PlainTextResponse)
    async def max_text_length() -> str:
        return str(MAX_CHARACTERS)

    @router.get("/check", include_in_schema=False)
    @router.post("/check", openapi_extra=form)
    async def check(request: Request) -> Response:
        """Proofread a text. Offsets count UTF-16 units, and include the markup."""
        asked = await _read(request)
        document = _Document.of(asked)
        seen = language_of(document.prose)
        variants = (_CODES.get(x.strip().lower(), "") for x in asked.preferredVariants.split(","))
        detected = next(x for x in (*variants, *_LANGUAGES) if x[:2] == seen)
        code = detected if asked.language == "auto" else _CODES.get(asked.language.lower(), "")
        if code[:2] not in checkers:
            known = ", ".join(x for x in _LANGUAGES if x[:2] in checkers) or "none"
            raise Refusal(
                400, f"no started model proofreads {excerpt(code or asked.language)}; the languages are: {known}"
            )
        matches = []
        if asked.mode != "textLevelOnly":  # an add-on asks twice, and would show each finding twice
            [correction], _ = await checkers[code[:2]].ask("correct", [document.prose])
            matches = [match for match in _matches(document, correction) if asked.wants(match["rule"])]
        software = {"name": "permlm", "version": permlm.__version__, "buildDate": None, "apiVersion": 1}
        found = {"name": _LANGUAGES[detected], "code": detected, "confidence": 1.0, "source": "script"}
        return reply(
            {
                "software": software | {"premium": False, "status": ""},
                "warnings": {"incompleteResults": False},
                "language": {"name": _LANGUAGES[code], "code": code, "detectedLanguage": found},
                "matches": matches,
            }
        )

    return router
