"""Proofreading: with models that know a few sentences by heart, and with the ready ones."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CHINESE, close, from_hub, joint, json_rows, prose, random_lm

import permlm
from permlm.engine.requests import ScoringRequest, whole_distribution
from permlm.inference.correction.dictionary import dictionary, slip_cost
from permlm.inference.correction.han import han_table
from permlm.inference.correction.language import Mistake, Proposal
from permlm.inference.correction.passages import Passage
from permlm.inference.correction.weighing import weigh
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer

CASES = Path(__file__).parent / "cases" / "documents"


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
def test_each_kind_of_chinese_mistake_is_mended(chinese, typed, edits):
    found = chinese.correct(typed, caution=-3)  # a toy model is less sure than a real one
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


def passes(monkeypatch, lm):
    """A list that grows by each request that the engine scores."""
    asked, score = [], lm._engine.score

    def counting(requests, *measure):
        asked.extend(requests := list(requests))
        return score(requests, *measure)

    monkeypatch.setattr(lm._engine, "score", counting)
    return asked


def test_only_a_changed_sentence_is_read_again_until_the_weights_change(run, monkeypatch):
    lm = permlm.load(run)
    asked, text = passes(monkeypatch, lm), "The cat drinks mikl. The owl hunts mice.\n\nThe owl hnuts mice."
    first, n_first = lm.correct(text), len(asked)
    assert lm.correct(text) == first and len(first.edits) == 2 and len(asked) == n_first
    lm.correct(text.replace("The owl hunts", "The cat hunts"))
    assert 0 < len(asked) - n_first < n_first / 2
    with torch.no_grad():
        for weight in lm.network.parameters():
            weight.mul_(0.9)
    assert lm.correct(text).edits[0].gain != first.edits[0].gain


def test_the_work_grows_in_step_with_the_document(run, monkeypatch):
    lm, tokens = permlm.load(run), []
    for first, count in ((100, 10), (200, 100)):
        asked = passes(monkeypatch, lm)
        lm.correct(" ".join(f"The cat drinks mikl {number} times." for number in range(first, first + count)))
        tokens.append(sum(len(request.ids) for _, request in asked) / count)
    assert tokens[1] == pytest.approx(tokens[0], rel=0.2)


def test_proposals_that_share_a_pass_gain_what_they_gain_alone(chinese, monkeypatch):
    passage, asked = Passage(chinese._engine, "背京欢迎你。", (), True), passes(monkeypatch, chinese)
    proposals = [Proposal(0, len(new), new, Mistake("any", 0), 0) for new in ("北", "上", "他", "上海")]
    weighed = weigh(chinese._engine, [(passage, proposal) for proposal in proposals])
    assert len(asked) == 3
    for (_, end, new, *_), gain, surprise in weighed:
        texts = passage.text, new + passage.text[end:]
        typed, meant = (joint(chinese, passage.encode(x), [1, 2][:end]).sum() for x in texts)
        close(torch.tensor([gain, surprise]), torch.stack([meant - typed, -meant]), 1e-3)


def test_a_converted_models_rough_pass_is_that_of_a_masked_model_with_its_weights():
    converted, masked = (random_lm(x, positions="absolute", placeholders=x == "plm") for x in ("plm", "mlm"))
    masked.network.load_state_dict(converted.network.state_dict(), strict=False)
    ids, targets = converted.tokenizer.encode("abcdeabcd"), [1, 5, 6]
    request = ScoringRequest(np.array(ids), np.array(targets), is_rough=True)
    [(_, _, rough)] = converted._engine.score([(None, request)], whole_distribution)
    hidden = [converted.tokenizer.special.mask if at in targets else token for at, token in enumerate(ids)]
    close(torch.tensor(rough), torch.cat([masked.log_probs(hidden, [target]) for target in targets]), 1e-4)


def test_the_dictionary_has_both_spellings_and_knows_the_likelier_slip():
    known = ["colour", "color", "organise", "Café", "cafe", "neighbour's", "they’ll"]
    assert [x for x in [*known, "recieve", "untill"] if dictionary().size(x) == 100] == ["recieve", "untill"]
    assert slip_cost("begining", "beginning") < slip_cost("begining", "beguiling")
    assert slip_cost("fysics", "physics") < slip_cost("fysics", "basics")


@pytest.fixture(scope="module")
def english():
    return from_hub("english", precision="int8")


@pytest.mark.parametrize(
    ("typed", "meant", "kind"),
    [
        ("It was longer then I expected.", "It was longer than I expected.", "confused word"),
        ("I think there going home now.", "I think they're going home now.", "confused word"),
        ("My sister have read it too.", "My sister has read it too.", "agreement"),
        ("There is a apple on the table.", "There is an apple on the table.", "wrong article"),
        ("I want go home tomorrow.", "I want to go home tomorrow.", "missing preposition"),
        ("I have a big very house.", "I have a very big house.", "word order"),
        ("I like it alot.", "I like it a lot.", "missing space"),
        ("She left with out her coat.", "She left without her coat.", "extra space"),
        ("She doesnt like it.", "She doesn't like it.", "apostrophe"),
        ("My friend is from england.", "My friend is from England.", "capital letter"),
        ("We will go in the the morning.", "We will go in the morning.", "doubled word"),
        ("The flurbixt was late.", "The flurbixt was late.", "unknown word"),
    ],
)
def test_english_finds_each_kind_of_mistake_and_names_it(english, typed, meant, kind):
    found = english.correct(typed)
    [finding] = found.edits + found.suggestions
    assert (typed[: finding.start] + finding.new + typed[finding.end :], finding.kind) == (meant, kind)


def test_english_mends_the_commonest_misspellings(english):
    found = english.correct_document(CASES / "common-misspellings.txt")
    meant = (
        "definitely receive separate occurred accommodation embarrassing necessary until government believe weird "
        "beginning argument truly tomorrow existence independent recommend occasion environment"
    )
    assert [edit.new for edit in found.edits] == meant.split()


def test_english_leaves_names_either_spelling_and_recurring_terms(english):
    clean = ["My neighbour's favourite colour is grey, said Kowalczyk to Dmitry.", "The color of the center is gray."]
    assert [x.edits + x.suggestions for x in english.correct(clean)] == [[], []]
    sentence = "The wrapper reads the pakage from the disk."
    assert english.correct(sentence).edits
    assert not english.correct(sentence + " Each pakage has a name." * 40).edits


def test_of_is_mended_to_have_but_never_the_reverse(english):
    texts = ["You should of told me.", "Figures and Ready models have the methods and the rest."]
    assert [[x.new for x in found.edits + found.suggestions] for found in english.correct(texts)] == [["have"], []]


@pytest.mark.parametrize(
    ("model", "own", "foreign"),
    [
        ("english", "I did not recieve it.", "该用哪个状态来预测下一个词元？转换预训练模型。我们明天在见。"),
        ("chinese", "我们要面対现实。", "I did not recieve the encodings."),
    ],
)
def test_a_model_only_suggests_in_a_language_that_it_was_not_made_for(model, own, foreign, caplog):
    lm = from_hub(model, precision="int8")
    with caplog.at_level("INFO", "permlm"):
        assert lm.correct(own).edits and "another language" not in caplog.text
        found = lm.correct(foreign)
    assert found.suggestions and found.corrected == foreign and "another language" in caplog.text


def test_chinese_leaves_a_recurring_term_of_two_characters_but_mends_a_slip_beside_it():
    lm, sentence = from_hub("chinese", precision="int8"), "原作者的代码会让它关注所有词元，包括它自己。"
    others = "".join(f"{before}词元。" for before in ["这些", "每个", "预测", "目标", "其余", "读完", "输入", "隐藏"])
    assert [x.old for x in lm.correct(sentence).edits] == ["词"]
    assert not lm.correct(sentence + others).edits
    assert lm.correct("我们先读第一个词词元。" + others).corrected == "我们先读第一个词元。" + others
    assert lm.correct(others + "\n\n我们先读第一个词词元").corrected == others + "\n\n我们先读第一个词元"


def test_chinese_keeps_its_script_and_its_names_and_mends_swapped_and_japanese_characters():
    lm = from_hub("chinese", precision="int8")
    expected = {"traditional": ["園", "們"], "chinese-names": [], "chinese-swapped": ["极性", "企业"]}
    assert {name: [x.new for x in lm.correct_document(CASES / f"{name}.txt").edits] for name in expected} == expected
    assert not lm.correct("为浏览器、编辑器或应用程序提供模型服务").edits
    japanese = lm.correct(["我们要面対现实。", "這件事跟我沒有関係。"])
    assert [x.corrected for x in japanese] == ["我们要面对现实。", "這件事跟我沒有關係。"]
