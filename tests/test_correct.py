"""Spelling correction, with a model that knows a few sentences by heart."""

import sys

import pytest
import torch
from helpers import CHINESE, close, joint, json_rows, prose

import permlm
from permlm.inference.correction import corrector
from permlm.inference.correction.han import han_table
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer


@pytest.fixture(scope="module")
def chinese(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chinese")
    (folder / "text.txt").write_text("\n\n".join(CHINESE * 60) + "\n\n背经换迎天汽工圆末未", encoding="utf-8")
    return permlm.pretrain(folder / "text.txt", folder / "run", characters=True, steps=300, batch_size=16, seq_len=24)


@pytest.mark.parametrize(
    ("typed", "meant", "kind"),
    [
        ("在", "再", "same sound"),
        ("四", "是", "near sound"),
        ("经", "轻", "like initial"),
        ("未", "末", "shape"),
        ("她", "他", "pronoun"),
        ("错", "扩", "pinyin letter"),
        ("猫", "国", None),
    ],
)
def test_the_table_knows_how_two_characters_are_alike(typed, meant, kind):
    assert han_table().confusions(typed).get(meant) == kind


@pytest.mark.parametrize(
    ("typed", "edits"),
    [
        ("今天天气很好，我们去公园。", []),
        ("今天天汽很好，我们去工园。", [(3, 4, "汽", "气"), (10, 11, "工", "公")]),
        ("今天天气很好，我们去工圆。", [(10, 12, "工圆", "公园")]),
        ("上海是一个大城城市。", [(7, 8, "城", "")]),
        ("上海是一个大市。", [(6, 6, "", "城")]),
    ],
)
def test_each_kind_of_chinese_mistake_is_mended(chinese, monkeypatch, typed, edits):
    monkeypatch.setattr(corrector, "_SURPRISING", -3)  # a toy model is less sure than a real one
    found = chinese.correct(typed, caution=-3)
    assert found.corrected in CHINESE
    assert [(edit.start, edit.end, edit.old, edit.new) for edit in found.edits] == edits


def test_the_gain_is_the_ratio_of_the_two_texts_probabilities_and_caution_is_in_its_nats(chinese):
    typed, end = "他喜换喝茶，也喜欢看书。", [chinese._model.pretraining.text_end]
    found = chinese.correct(typed)
    wrong, right = (joint(chinese, end + chinese.tokenizer.encode(x), [3]) for x in (typed, found.corrected))
    close([edit.gain for edit in found.edits], right - wrong, 1e-3)
    assert not chinese.correct(typed, caution=found.edits[0].gain).edits


def test_all_other_text_is_kept_however_long_and_protected_terms_stay(run):
    lm, clean = permlm.load(run), "  " + prose(14, seed=3).replace("\n", "\r\n") + "\t😀 e\u0301 a@mikl.org "
    typed = clean.replace("drinks milk", "drinks mikl").replace("owl hunts", "owl hnuts")
    found = lm.correct(typed, caution=-3)
    assert found.corrected == clean and len(found.edits) > 10
    assert all(typed[edit.start : edit.end] == edit.old for edit in found.edits)
    assert {x.old for x in lm.correct(typed, caution=-3, protect=["MIKL", "nut"]).edits} == {"hnuts"}
    assert [x.corrected for x in lm.correct(["", " ", "12"])] == ["", " ", "12"]


def test_a_real_word_in_the_wrong_place_is_mended_by_any_kind_of_model(tmp_path):
    (tmp_path / "text.txt").write_text("They lost their keys.\n\nWe went there today.\n\n" * 80)
    words = ["They", "lost", "their", "keys", "We", "went", "there", "today"]
    learn_tokenizer([" ".join(words) + "."], VocabularyOptions()).with_terms(words).save(tmp_path / "tokenizer")
    options = {"tokenizer": tmp_path / "tokenizer", "steps": 80, "batch_size": 16, "seq_len": 12}
    for objective in ("plm", "clm", "mlm"):
        lm = permlm.pretrain(tmp_path / "text.txt", tmp_path / objective, objective=objective, **options)
        found = lm.correct(["They lost there keys.", "We went there today."], caution=-7)
        assert [x.corrected for x in found] == ["They lost their keys.", "We went there today."], objective


def test_results_do_not_depend_on_the_batch(chinese):
    texts = ["今天天汽很好，我们去工圆。", "背京欢迎你。", "上海是一个大城城市。"]
    for together, text in zip(chinese.correct(texts), texts, strict=True):
        alone = chinese.correct(text)
        assert together.corrected == alone.corrected != text
        close(torch.tensor([x.gain for x in together.edits]), [x.gain for x in alone.edits], 1e-3)


def test_the_command_gives_text_to_a_pipe_a_diff_to_a_terminal_and_keeps_columns(chinese, cli, tmp_path, monkeypatch):
    chinese.save(model := tmp_path / "model")
    (table := tmp_path / "rows.csv").write_text("id,text\n1,背京欢迎你。\n2,北京欢迎你。\n", encoding="gb18030")
    arguments = ("correct", model, table, "--encoding", "gb18030")
    assert cli(*arguments)[1] == "北京欢迎你。\n" * 2
    first, second = json_rows(cli(*arguments, "--json")[1])
    assert (first["id"], first["text"], first["corrected"], second["edits"]) == ("1", "背京欢迎你。", CHINESE[0], [])
    assert [list(edit) for edit in first["edits"]] == [["start", "end", "old", "new", "gain", "kind", "alternatives"]]
    (tmp_path / "names.txt").write_text("背京\n\n", encoding="utf-8")
    assert cli(*arguments, "--protect", tmp_path / "names.txt")[1].startswith("背京")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*arguments)[1].startswith("[-背-]{+北+}京欢迎你。\t+")
