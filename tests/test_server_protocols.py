"""Each protocol gives the library's answers to its real clients, and refuses in its own format."""

import inspect
import json
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import language_tool_python
import openai
import pytest
from helpers import CHINESE, close, json_rows, random_lm
from serving import serving
from test_promises import assert_alike

import permlm
from permlm.inference.correction.findings import Correction, Edit
from permlm.server.native import JOBS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as openai calls its completions
TEXTS = ["The cat drinks milk.", "", "The café serves <b>crêpes</b>"]


@pytest.fixture(scope="module")
def models(run):
    classifier = permlm.load(Path(__file__).parent / "stored/v1/classifier")
    return {"tiny/run": permlm.load(run), "classifier": classifier, "han": random_lm(alphabet="".join(CHINESE))}


@pytest.fixture(scope="module")
def lm(models):
    return models["tiny/run"]


@pytest.fixture(scope="module")
def server(models):
    with serving(models) as client:
        yield client


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_each_job_gives_what_its_command_prints(server, run, cli, tmp_path):
    (path := tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    for job, texts, options, command in [
        ("score", TEXTS, {"method": "backward"}, [path, "--method", "backward"]),
        (
            "score",
            TEXTS,
            {"per_token": True, "top": 2, "per_word": True},
            [path, "--per-token", "--top", 2, "--per-word"],
        ),
        ("generate", ["The owl"], {"seed": 3, "max_tokens": 5}, ["The owl", "--seed", 3, "--max-tokens", 5]),
    ]:
        assert_alike(server.results(job, texts, **options), json_rows(cli(job, run, *command, "--json")[1]))
    printed = json_rows(cli("fill", run, "The <mask:1-2> drinks", "--top", 3, "--json")[1])
    assert_alike(server.results("fill", ["The <mask:1-2> drinks"], top=3), [printed])


def test_the_other_jobs_equal_the_library_and_find_their_model(server, models, lm):
    close(server.results("embed", TEXTS, pooling="cls"), lm.embed(TEXTS, "cls"))
    assert_alike(server.results("predict", TEXTS), list(models["classifier"].predict(TEXTS)))
    [found] = server.results("correct", ["The cat drinks mikl."], caution=-5)
    assert_alike(found, asdict(lm.correct("The cat drinks mikl.", caution=-5)))
    [score] = server.results("score", ["北京"], model="han", context=["你"])
    close(score["log_prob"], models["han"].score("北京", context="你").log_prob)
    explained = server.post("/api/explain", {"text": "The cat", "order": [2, 1]}).json()["results"]
    assert_alike(explained, list(permlm.explain("The cat", lm, order=[2, 1]).as_json()))
    described = server.get("/api/models").json()["results"]
    assert [(x["languages"], x["task"]) for x in described] == [(["en"], None), (["en"], "classify"), (["zh"], None)]


@pytest.mark.parametrize("job", JOBS)
def test_a_jobs_fields_are_its_methods_arguments(job, server):
    method = getattr(permlm.LanguageModel, job)
    named = set(list(inspect.signature(method).parameters)[2:]) - {"options", "full"}
    fields = set(JOBS[job][0].model_fields) - {"model", "texts"}
    assert named <= fields and all(f"{name}:" in method.__doc__ for name in fields)
    assert f"/api/{job}" in server.get("/openapi.json").json()["paths"]


def test_the_likeliest_tokens_are_those_of_the_whole_distribution(lm):
    ids = lm.encode("The cat drinks")
    expected = lm.log_probs(ids, range(1, len(ids))).topk(3)
    tokens = lm.score("The cat drinks", per_token=True, top=3).tokens
    close([[guess.log_prob for guess in token.best] for token in tokens], expected.values)
    assert tokens[2].best[0].text == " drinks"
    with pytest.raises(permlm.SettingsError, match="one order"):
        lm.score("The cat", "random", per_token=True, top=3)


@pytest.mark.parametrize(
    "path, body, status, words",
    [
        ("/api/score", {"texts": "one"}, 400, "`texts`"),
        ("/api/score", {"texts": ["a"], "methd": "forward"}, 400, "'methd' is not supported"),
        ("/api/score", {"texts": ["a"], "per_word": "yes"}, 400, "`per_word`"),
        ("/api/score", {"texts": ["a\ud800"]}, 400, "surrogate"),
        ("/api/score", {"texts": ["a"], "\ud800": 1}, 400, ""),
        ("/api/score", {"texts": ["a"], "context": ["a", "b"]}, 400, "2 contexts"),
        ("/api/score", {"texts": ["a"], "seed": 10**400, "top": -1}, 400, "`top`"),
        ("/api/score", ["a"], 400, "JSON object"),
        ("/api/score", {"texts": ["a"], "model": "/etc"}, 404, "was not started"),
        ("/api/score", {"texts": ["a"] * 2049}, 400, "2048"),
        ("/api/score", {"texts": ["a"] * 2000, "context": "a" * 101}, 413, "200,000"),
        ("/api/score", {"texts": ["a" * 20_001], "method": "pseudo"}, 413, "20,000"),
        ("/api/fill", {"texts": ["<mask>"], "top": 0}, 400, "`top` must be"),
        ("/api/fill", {"texts": ["<mask>"], "beam": 257}, 400, "256"),
        ("/api/fill", {"texts": ["<mask>"] * 65}, 413, "64"),
        ("/api/generate", {"texts": ["a"], "max_tokens": 2049}, 400, "2048"),
        ("/api/predict", {"texts": ["a"], "model": "han"}, 400, "no task head"),
        ("/api/explain", {"text": "a", "out": "a.svg"}, 400, "'out' is not supported"),
        ("/api/evaluate", {}, 404, "/docs"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, status, words):
    response = server.post(path, body)
    assert response.status_code == status and words in response.json()["error"]["message"], response.text


@pytest.mark.parametrize("body", [b"{", b"\xff\xfe\xfd", b"[" * 100_000, b'{"texts": ["a"], "caution": NaN}', b""])
def test_broken_json_is_refused(server, body):
    response = server.post("/api/correct", data=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400 and response.json()["error"]["type"] == "invalid_request_error"


def test_openai_lists_models_and_embeds(client, lm):
    assert [model.id for model in client.models.list()] == ["tiny/run", "classifier", "han"]
    assert client.models.retrieve("tiny/run").id == "tiny/run"
    for how in ({}, {"encoding_format": "float"}):
        found = client.embeddings.create(model="tiny/run", input=TEXTS, **how)
        close([row.embedding for row in found.data], lm.embed(TEXTS))
    assert found.usage.prompt_tokens == sum(len(lm.tokenizer.encode(text)) for text in TEXTS)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_completions_equal_generate(client, lm, stream):
    def complete(prompt, **options):
        """Each choice's text, and why it ended."""
        found = client.completions.create(model="tiny/run", prompt=prompt, stream=stream, **options)
        parts = [choice for chunk in found for choice in chunk.choices] if stream else found.choices
        own = [[part for part in parts if part.index == index] for index in sorted({part.index for part in parts})]
        assert not any(part.finish_reason for choice in own for part in choice[:-1])
        return [("".join(part.text for part in choice), choice[-1].finish_reason) for choice in own]

    assert complete("The cat", max_tokens=2, temperature=0) == [(" drinks milk", "length")]
    assert complete("The cat", max_tokens=2, temperature=0, echo=True) == [("The cat drinks milk", "length")]
    assert complete("The cat", temperature=0, stop=["zzz", "ks mi"]) == [(" drin", "stop")]
    assert complete("The cat", max_tokens=1, temperature=0, suffix="milk.") == [(" drinks ", "length")]
    prompts = ["The", "The owl hunts mice."]
    expected = [lm.generate(x, 20, temperature=1, seed=seed, full=True) for x in prompts for seed in (5, 6)]
    reasons = ["length" if x.n_tokens == 20 else "stop" for x in expected]
    assert complete(prompts, max_tokens=20, seed=5, n=2) == [
        *zip((x.continuation for x in expected), reasons, strict=True)
    ]
    assert "stop" in reasons


def test_a_stream_comes_in_pieces_and_counts_its_tokens(client):
    how = {"max_tokens": 3, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="tiny/run", prompt="The cat", **how)
    assert [chunk.choices[0].text for chunk in chunks] == [" drinks", " milk", ".", ""]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 2, 3)


def test_echo_with_logprobs_scores_the_prompt_and_what_follows(client, lm):
    def logprobs(prompt, **options):
        return client.completions.create(model="tiny/run", prompt=prompt, temperature=0, **options).choices[0].logprobs

    text = "The café hunts 鼠 "
    found = logprobs(text, max_tokens=0, echo=True, logprobs=2)
    assert "".join(found.tokens) == text and all(map(text.startswith, found.tokens, found.text_offset))
    close(sum(found.token_logprobs), lm.score(text, end=False).log_prob, 1e-4)
    assert next(iter(found.top_logprobs[2])) == " serves" and found.top_logprobs[2][" hunts"] == found.token_logprobs[2]
    found = logprobs("The cat", max_tokens=2, logprobs=0)
    assert (found.tokens, found.text_offset) == ([" drinks", " milk"], [7, 14])
    close(sum(found.token_logprobs), lm.score(" drinks milk", context="The cat").log_prob, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 0.5},
        {"presence_penalty": -1},
        {"best_of": 2},
        {"logit_bias": {"5": 1}},
        {"prompt": [5, 6]},
        {"logprobs": 1, "suffix": "a"},
        {"stop": ""},
    ],
)
def test_openai_refuses_by_name_what_it_does_not_honour(client, options):
    defaults = {"prompt": "The", "frequency_penalty": 0, "presence_penalty": 0.0, "best_of": 1, "logit_bias": {}}
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="tiny/run", max_tokens=1, **defaults | options)
    assert refused.value.param == next(iter(options))


def test_openai_errors_have_their_own_classes(client):
    with pytest.raises(openai.NotFoundError, match="was not started"):
        client.completions.create(model="openai-community/gpt2", prompt="The")
    with pytest.raises(openai.BadRequestError, match="`top_p` must be"):
        client.completions.create(model="tiny/run", prompt="The", top_p=2, stream=True)
    with pytest.raises(openai.BadRequestError, match="have 128"):
        client.embeddings.create(model="tiny/run", input="The", dimensions=3)


@pytest.fixture
def findings(lm, monkeypatch):
    """A proofreader with one finding of each shape, so that the tests do not depend on a toy model's taste."""

    def correction(text):
        def found(before, old, new, kind, alternatives=()):
            start = text.find(before + old) + len(before)
            return [Edit(start, start + len(old), old, new, 9.0, kind, list(alternatives))] * (before + old in text)

        edits = found("", "mikl", "milk", "spelling", ["mill"]) + found("very ", "very ", "", "extra word")
        unsure = found("drinks ", "", "the ", "missing word") + found("", "zqx", "zqx", "spelling")
        return Correction(text, text, edits, unsure)

    monkeypatch.setattr(lm, "correct", lambda texts: list(map(correction, texts)))


def underlined(text, match):
    return text.encode("utf-16-le")[2 * match["offset"] :][: 2 * match["length"]].decode("utf-16-le")


def test_language_tool_python_corrects_through_it(server, findings):
    with language_tool_python.LanguageTool("en-US", remote_server=server.url) as tool:
        assert tool.correct("🐈 drinks very very cold mikl, zqx.") == "🐈 drinks the very cold milk, zqx."
        tool.disabled_categories = {"SUGGESTIONS"}
        assert [match.replacements for match in tool.check("It drinks mikl, zqx.")] == [["milk", "mill"]]


def test_pylanguagetool_gets_offsets_in_utf16_units(server, findings, monkeypatch):
    # Its command line imports this to print its version, and setuptools no longer has it.
    monkeypatch.setitem(sys.modules, "pkg_resources", ModuleType("pkg_resources"))
    from pylanguagetool import api as pylanguagetool

    url, text = f"{server.url}/v2/", "A dog. 🐈🐈 drinks cold mikl and zqx. An owl."
    assert {"name": "Chinese", "code": "zh", "longCode": "zh-CN"} in pylanguagetool.get_languages(url)
    found = pylanguagetool.check(text, url, "auto", preferred_variants="de-DE,en-GB", mother_tongue="de", picky=True)
    matches = found["matches"]
    assert found["language"]["code"] == "en-GB" and matches[0]["sentence"] == "🐈🐈 drinks cold mikl and zqx."
    assert [underlined(text, match) for match in matches] == ["cold", "mikl", "zqx"]
    assert [underlined(x["context"]["text"], x["context"]) for x in matches] == ["cold", "mikl", "zqx"]
    assert [[x["value"] for x in match["replacements"]] for match in matches] == [["the cold"], ["milk", "mill"], []]
    only = pylanguagetool.check(text, url, "en", enabled_rules="PERMLM_MISSING_WORD_RULE", enabled_only=True)
    assert only["matches"] == matches[:1]
    assert pylanguagetool.check(text, url, "en", disabled_rules="PERMLM_MISSING_WORD_RULE")["matches"] == matches[1:]
    assert pylanguagetool.check("北京欢迎你。", url, "auto")["language"]["code"] == "zh-CN"


def test_markup_counts_in_offsets_and_is_never_replaced(server, findings):
    parts = [{"markup": "<p title='🐈'>"}, {"text": "Cold mikl"}, {"markup": "</p>", "interpretAs": "\n\n"}]
    parts += [{"text": "z"}, {"markup": "<b>"}, {"text": "qx "}, {"markup": "&x;", "interpretAs": "very very "}]
    source = "".join(part.get("text") or part["markup"] for part in parts)
    # As the browser add-on sends it.
    form = {"data": json.dumps({"annotation": parts}), "language": "en-us", "textSessionId": "1:2", "level": "picky"}
    form |= {
        "enableHiddenRules": "true",
        "noopLanguages": "sv",
        "mode": "allButTextLevelOnly",
        "useragent": "webextension",
    }
    [match] = server.post("/v2/check?c=1&instanceId=1&v=8", data=form).json()["matches"]
    assert underlined(source, match) == "mikl"
    assert server.post("/v2/check", data=form | {"mode": "textLevelOnly"}).json()["matches"] == []


def test_check_shows_the_real_correctors_findings(server, lm, monkeypatch):
    correct = lm.correct
    monkeypatch.setattr(lm, "correct", lambda texts: correct(texts, caution=-5))
    [match] = server.get("/v2/check", params={"language": "en", "text": "The cat drinks mikl."}).json()["matches"]
    assert (match["offset"], match["length"], match["replacements"][0]) == (15, 4, {"value": "milk"})


@pytest.mark.parametrize(
    "form, status, words",
    [
        ({"text": "a"}, 400, "`language`"),
        ({"language": "en"}, 400, "'text'"),
        ({"language": "de-DE", "text": "a"}, 400, "en-US"),
        ({"language": "en", "text": "a", "data": '{"text": "a"}'}, 400, "either"),
        ({"language": "en", "text": "a", "dicts": "mine"}, 400, "'dicts' is not supported"),
        ({"language": "en", "data": "{"}, 400, "'data'"),
        ({"language": "en", "data": '{"annotation": [{"text": "a", "markup": "b"}]}'}, 400, "each entry"),
        ({"language": "en", "text": "a" * 200_001}, 413, "200,000"),
        (b"language=en&text=%ff", 400, "UTF-8"),
    ],
)
def test_languagetool_refuses_in_plain_text(server, form, status, words):
    response = server.post("/v2/check", data=form)
    assert response.status_code == status and response.text.startswith("Error: ") and words in response.text
