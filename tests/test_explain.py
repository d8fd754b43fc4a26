"""`permlm explain`: its masks, its account of a model, and its drawings."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from checkpoints import language_model
from helpers import close, joint, json_rows, random_lm
from matplotlib import font_manager, image
from rich.cells import cell_len

import permlm
from permlm.studies.explain.fonts import fonts_for
from permlm.studies.explain.order import split_text

EXAMPLE = ("explain", "北京欢迎你", "--order", "4,2,5,3,1")


def bits(text):
    return [[int(bit) for bit in row] for row in text.split()]


def test_masks_are_in_text_order_and_positions_count_from_one(cli):
    [row] = json_rows(cli(*EXAMPLE, "--json")[1])
    assert row["tokens"] == list("北京欢迎你") and row["factors"][2] == {"target": 5, "sees": [2, 4]}
    assert row["content_mask"] == bits("11111 01010 01111 00010 01011")
    assert row["query_mask"] == bits("01111 00010 01011 00000 01010")
    cut, plain = json_rows(
        cli("explain", "--order", "4，2，5，3，1", "北京欢迎你", "--order", "1 2 3 4 5", "--cut", 3, "--json")[1]
    )
    assert cut["content_mask"] == bits("11111 01011 01111 01011 01011")
    assert cut["query_mask"] == bits("01111 00000 01011 00000 00000")
    assert [factor["target"] for factor in plain["factors"]] == [4, 5]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("New York is  a city.", "New|York|is|a|city."),
        ("hello", "h|e|l|l|o"),
        ("我爱 New York", "我|爱|New|York"),
        ("我爱NLP。", "我|爱|NLP|。"),
        ("北京 欢迎 你", "北京|欢迎|你"),
        ("e\u0301té", "e\u0301|t|é"),
        ("น้ำดี", "น้ำ|ดี"),
    ],
)
def test_tokens_are_words_or_characters_where_there_are_no_spaces(text, tokens):
    assert split_text(text) == tokens.split("|")


def test_the_terminal_shows_every_view_with_wide_characters_aligned(cli):
    lines = cli("explain", "北a京", "--order", "3,1,2")[1].splitlines()
    for expected in ("  p(京)", "  p(北 | 京)", "  p(a | 北 京)", "Partial prediction, with --cut 2"):
        assert expected in lines
    first = next(number for number, line in enumerate(lines) if line.startswith("content stream"))
    assert lines[first + 1 : first + 5] == [
        "   北 a 京             北 a 京",
        "北  # .  #          北  . .  #",
        " a  # #  #           a  # .  #",
        "京  . .  #          京  . .  .",
    ]
    shuffled = next(number for number, line in enumerate(lines) if line.startswith("(京,3)"))
    assert [line.split()[1:4] for line in lines[shuffled : shuffled + 3]] == [list("#.."), list("##."), list("###")]
    assert "  3,1,2: 北 on its left, 京 on its right" in lines
    assert [line.split()[:5] for line in lines[-4:-1:2]] == [[">", "a", "#", "#", "."], ["<e>", "#", "#", "#", "#"]]


def test_a_long_text_fits_the_terminal_and_cannot_steer_it(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = cli("explain", "unquestionably " * 12 + "\x1b[2J \u202e [bold]")
    assert status == 0 and "\\x1b[2J" in out and "[bold]" in out and not {"\x1b", "\u202e"} & set(out)
    assert max(cell_len(line) for line in out.splitlines() if "#" in line) <= 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a b c", "--order", "0,1,2"], "from 1 to 3 once"),
        (["a b c", "--order", "1,1,2"], "1 'a', 2 'b', 3 'c'"),
        (["a b c", "--order", "1,2"], "from 1 to 3 once"),
        (["a b c", "--cut", 3], "--cut must be from 0 to 2"),
        ([" "], "empty"),
        (["a " * 65], "at most 64"),
        (["a b", "--layer", 1], "--layer needs --model"),
        (["a b", "--out", "a.pdf"], ".svg or .png"),
    ],
)
def test_mistakes_are_named(cli, arguments, message):
    status, out, messages = cli("explain", *arguments)
    assert (status, out) == (2, "") and message in messages


def explained(cli, folder, lm, *arguments):
    lm.save(folder / "model")
    status, out, messages = cli("explain", "abcde", "--model", folder / "model", "--json", *arguments)
    assert status == 0, messages
    return json_rows(out)[0]


@pytest.mark.parametrize("positions", ["relative", "absolute"])
@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
def test_predictions_are_those_of_log_probs_and_the_terms_give_the_weights(tmp_path, cli, objective, positions):
    lm = random_lm(objective, positions=positions)
    row = explained(cli, tmp_path, lm, *["--order", "4,2,5,3,1"] * (objective != "clm"))
    close([found["log_prob"] for found in row["predictions"]], joint(lm, row["ids"], row["targets"]))
    best = lm.log_probs(row["ids"], row["targets"]).exp().amax(1)
    close([found["best"][0]["probability"] for found in row["predictions"]], best)
    attention = row["attention"]
    visible = torch.tensor(attention["visible"]).bool()
    scores = sum(torch.tensor(term) for term in attention["terms"].values())
    close(scores.masked_fill(~visible, -math.inf).softmax(1).nan_to_num(), attention["weights"])
    if objective != "mlm":
        assert attention["visible"] == [row["query_mask"][target] for target in row["targets"]]
    assert cli("explain", "abcde", "--model", tmp_path / "model")[0] == 0


def test_each_term_is_its_part_of_the_formula(tmp_path, cli):
    """In the first layer every query is w and every key an embedding, so the formula can be written out."""
    lm = random_lm()
    flags = ["--order", "4,2,5,3,1", "--cut", 4, "--layer", 1, "--head", 2, "--second-segment", 3]
    row, attention, head = explained(cli, tmp_path, lm, *flags), lm.network.layers[0].attention, slice(4, 8)
    q = attention.query.weight[head] @ lm.network.embeddings.query_start
    k = lm.network.embeddings.tokens.weight[row["ids"]] @ attention.key.weight[head].T
    angles = torch.outer(-torch.arange(5.0), 10_000 ** (-torch.arange(8) / 8))  # the target is token 0
    r = torch.cat([angles.sin(), angles.cos()], 1) @ attention.distance.weight[head].T
    u, v, s = attention.biases.content[1], attention.biases.position[1], attention.biases.segment[1]
    segment = attention.segment_keys[[0, 0, 1, 1, 1], 1] @ (q + s)
    expected = [k @ q, r @ q, k @ u, r @ v, segment - segment[0]]
    close(list(row["attention"]["terms"].values()), torch.stack(expected)[:, None] / 2)


def test_an_svg_holds_the_users_text_as_text_and_overwrites_nothing(tmp_path, cli):
    path, tokens = tmp_path / "a.svg", ["<script>", "$x^2$", "&", "\\frac{", "北"]
    assert cli("explain", " ".join(tokens) + " \x01", "--out", path)[0] == 0
    texts = {element.text for element in ElementTree.parse(path).iter() if element.tag.endswith("text")}
    assert {*tokens, "\\x01", "content stream h"} <= texts
    before = path.read_bytes()
    assert cli("explain", "a b", "--out", path)[0] == 2 and path.read_bytes() == before


def test_a_png_is_drawn_with_a_model_too(tmp_path, run, cli):
    assert cli("explain", "The cat drinks", "--model", run, "--out", tmp_path / "a.PNG")[0] == 0
    assert len(np.unique(image.imread(tmp_path / "a.PNG")[::9, ::9].reshape(-1, 4), axis=0)) > 10


def test_without_a_chinese_font_the_message_names_one(tmp_path, cli, monkeypatch):
    bundled = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", bundled)
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    assert fonts_for("a北")[1] == "北"
    status, _, messages = cli(*EXAMPLE, "--out", tmp_path / "a.png")
    assert status == 2 and "Noto Sans CJK SC" in messages and not list(tmp_path.iterdir())
    status, _, messages = cli(*EXAMPLE, "--out", tmp_path / "a.svg")
    assert status == 0 and "Noto Sans CJK SC" in messages


def test_tokens_are_shown_as_text_and_a_converted_models_placeholders_are_explained(tmp_path):
    language_model(tmp_path / "base", "roberta")
    [row] = permlm.explain("a cé", tmp_path / "base").as_json()
    assert row["tokens"] == ["a", "c", "é…", "é…"] and "Ġ" not in str(row)
    lm = random_lm(positions="absolute", placeholders=True, mask_id=6)
    assert "is a placeholder" in str(permlm.explain("abc", lm, order=[1, 3, 2], cut=2))
    assert "placeholder" not in str(permlm.explain("abc", lm, order=[1, 2, 3], cut=2))
