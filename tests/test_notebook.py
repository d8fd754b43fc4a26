"""What a notebook needs: any shape, models and rows in memory, DataFrames and HTML."""

import json
from html.parser import HTMLParser
from pathlib import Path

import datasets
import pandas as pd
import pytest
from checkpoints import CONFIGS, MASKED, language_model
from helpers import QUICK, close, joint, prose, random_lm, same_weights
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import permlm

ROWS = [{"text": f"The {animal} drinks {n}.", "label": animal} for n in range(8) for animal in ("cat", "dog")]
HOSTILE = '<script>alert(1)</script> & "$x$" <img src=x>'


def test_the_example_notebook_runs_with_one_line_of_progress_for_each_run(tmp_path, monkeypatch):
    cells = json.loads((Path(__file__).parent.parent / "docs/notebook.ipynb").read_text(encoding="utf-8"))["cells"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell, results = InteractiveShell.instance(), []
    shell.kernel = None
    try:
        with capture_output() as shown:
            for cell in (cell for cell in cells if cell["cell_type"] == "code"):
                (done := shell.run_cell("".join(cell["source"]))).raise_error()
                results.append(done.result)
    finally:
        InteractiveShell.clear_instance()
    lines = [(x.update, x.data["text/plain"]) for x in shown.outputs if "Training" in x.data["text/plain"]]
    assert [is_update for is_update, _ in lines].count(False) == 2 and "step 100," in lines[-1][1]
    assert "Training:" not in shown.stderr and all("<table" in result._repr_html_() for result in results[1:])
    assert [prediction["label"] for prediction in results[-1]] == ["pet", "pet", "wild"]


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"layers": 3, "width": 192}, (3, 192, 6, 32, 768)),
        ({"width": 100}, (2, 100, 5, 20, 400)),
        ({"size": "small", "layers": 1, "heads": 8, "ff_width": 10}, (1, 256, 8, 32, 10)),
    ],
)
def test_what_is_left_out_of_a_shape_follows_the_width(tmp_path, corpus, options, shape):
    config = permlm.pretrain(corpus, tmp_path / "run", **QUICK, **options).network.config
    assert (config.n_layers, config.width, config.n_heads, config.head_width, config.ff_width) == shape
    with pytest.raises(permlm.SettingsError, match=r"`layers` was .+, and is now 5"):
        permlm.pretrain(corpus, tmp_path / "run", **QUICK, **options | {"layers": 5})


def test_impossible_shapes_are_refused(tmp_path, corpus, run):
    for options, message in [
        ({"width": 63}, "`width` must be even"),
        ({"width": 64, "heads": 3}, "as 1, 2, 4, 8, 16, 32 do"),
        ({"init": run, "width": 64}, "`width=64` contradicts `init="),
    ]:
        with pytest.raises(permlm.SettingsError, match=message):
            permlm.pretrain(corpus, tmp_path / "run", steps=1, **options)


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_a_loaded_model_trains_as_its_folder_does_and_is_left_unchanged(tmp_path, corpus, run, options):
    lm, options = permlm.load(run), options | {"steps": 2, "batch_size": 4}
    for train in (
        lambda start, out: permlm.pretrain(corpus, out / "continued", init=start, **options),
        lambda start, out: permlm.finetune(start, ROWS, "classify", out / "tuned", **options),
    ):
        assert same_weights(train(lm, tmp_path / "loaded"), train(run, tmp_path / "named"))
        assert same_weights(lm, permlm.load(run)) and all(weight.requires_grad for weight in lm.network.parameters())
    lm.network.embeddings.query_start.data += 1
    with pytest.raises(permlm.SettingsError, match="cannot resume"):
        permlm.finetune(lm, ROWS, "classify", tmp_path / "loaded/tuned", **options)


def test_texts_and_rows_in_memory_are_read_as_a_file_is(tmp_path, corpus):
    documents, held_out = prose(120).strip().split("\n\n"), permlm.Texts(prose(9, seed=1).split("\n\n"))
    (tmp_path / "valid.txt").write_text(prose(9, seed=1), encoding="utf-8")
    expected = permlm.pretrain(corpus, tmp_path / "file", valid=tmp_path / "valid.txt", **QUICK)
    forms = permlm.Texts(documents), pd.DataFrame({"text": documents}), datasets.Dataset.from_dict({"text": documents})
    for number, rows in enumerate(forms):
        assert same_weights(permlm.pretrain(rows, tmp_path / str(number), valid=held_out, **QUICK), expected)
        assert expected.evaluate(rows) == expected.evaluate(corpus)
    with pytest.raises(permlm.SettingsError, match="its data has changed"):
        permlm.pretrain(permlm.Texts(documents[1:]), tmp_path / "0", valid=held_out, **QUICK)
    with pytest.raises(permlm.DataError, match="has no text"):
        permlm.pretrain(permlm.Texts([]), tmp_path / "empty")


def test_results_become_frames(tmp_path):
    lm, path = random_lm(), tmp_path / "rows.csv"
    assert lm.score(["ab", "c"]).to_frame()["log_prob"].tolist() == [x.log_prob for x in lm.score(["ab", "c"])]
    assert lm.fill(["a<mask>", "<mask>b"], 2).to_frame().shape == (4, 8)
    path.write_text("method,text\nmine,ab\n")
    frame = permlm.Results(lm.score_file(path, text="text")).to_frame()
    assert frame[["input_method", "method", "text"]].to_numpy().tolist() == [["mine", "forward", "ab"]]


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_every_result(run):
    lm = permlm.load(run)
    corrected = lm.correct(
        f"The cat drinks mikl. {HOSTILE}", caution=-5, protect=["alert", "script", "img", "src", "x"]
    )
    for result, mark in [
        (lm.score(HOSTILE, per_word=True), "span"),
        (lm.score([HOSTILE]), "td"),
        (lm.fill(f"<mask> {HOSTILE}"), "td"),
        (corrected, "ins"),
    ]:
        page = Page(result)
        assert HOSTILE in page.text and mark in page.tags and not page.tags & {"script", "img"}
    page = Page(permlm.explain("<script> <img>"))
    assert "p(<img>" in page.text and not page.tags & {"script", "img"}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("family", [family for family in CONFIGS if family != "xlnet"])
def test_explain_gives_each_steps_prediction_in_every_family(tmp_path, corpus, family, converted):
    language_model(tmp_path / "base", family)
    lm = permlm.load(tmp_path / "base")
    lm = permlm.pretrain(corpus, tmp_path / "run", init=lm, steps=1, batch_size=2, seq_len=8) if converted else lm
    [row] = permlm.explain("the cat.", lm, cut=int(family in MASKED)).as_json()
    close([x["log_prob"] for x in row["predictions"]], joint(lm, row["ids"], row["targets"]), 1e-4)


def test_rows_in_memory_serve_wherever_texts_or_files_do(run, tmp_path):
    lm, frame = permlm.load(run), pd.DataFrame(ROWS)
    texts = frame["text"].tolist()
    assert lm.evaluate(frame["text"]) == lm.evaluate(permlm.Texts(texts))
    assert lm.score(frame) == lm.score(permlm.Texts(texts)) == lm.score(texts)
    close(lm.embed(frame), lm.embed(texts))
    assert lm.correct(frame[:1]) == [row.result for row in lm.correct_file(frame[:1])] == lm.correct(texts[:1])
    words = permlm.Results(lm.score_file(frame, per_word=True))[:2].to_frame(per_word=True)
    assert (
        words["word"].tolist() == " ".join(texts[:2]).split() and words["label"].tolist() == ["cat"] * 4 + ["dog"] * 4
    )
    assert permlm.write_word_scores(lm.score(texts[:2], per_word=True), tmp_path / "words.csv") == 8
    classifier = permlm.finetune(lm, frame, "classify", tmp_path / "tuned", steps=1)
    assert permlm.Results(classifier.predict_file(frame)).to_frame()["text"].tolist() == texts
    for call in (lm.evaluate, lambda texts: list(lm.score_file(texts))):
        with pytest.raises(permlm.PermlmError, match=r"permlm\.Texts"):
            call(texts)
