// One text in one order: its factors and masks, and what a model makes of them. It needs no server.
import { bar, button, card, field, h, menu, put, t, textBox } from "./dom.js";

const MOST_TOKENS = 64;
const UNSPACED = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}\\p{sc=Lao}\\p{sc=Khmer}\\p{sc=Myanmar}\\u3000-\\u303f\\uff00-\\uffef";
const TOKEN = new RegExp(`(?!\\s)[${UNSPACED}]\\p{M}*|[^\\s${UNSPACED}]+`, "gu");

const upTo = (length) => Array.from({ length }, (_, index) => index);
const named = (token) => (token.trim() ? token : "␣");

function shuffled(length) {
  return upTo(length).map((index) => [Math.random(), index]).sort(([a], [b]) => a - b).map(([, index]) => index);
}

/** Words, or characters where there are no spaces. */
export function splitText(text) {
  const tokens = text.match(TOKEN) ?? [];
  return tokens.length === 1 ? [...tokens[0]] : tokens;
}

/** The whole method: each token has a rank, and the context shares the lowest. */
function visibility({ order, cut }) {
  const rank = (index) => Math.max(0, order.indexOf(index) + 1 - cut);
  const ranks = upTo(order.length).map(rank);
  return { content: (row, column) => ranks[column] <= ranks[row], query: (row, column) => ranks[column] < ranks[row] };
}

/** `rows` and `columns` are pairs of a token's index and its label. `cell` gives a cell's element. */
function grid(id, title, rows, columns, cell) {
  const head = h("tr", {}, h("td"), columns.map(([, label]) => h("th", { scope: "col" }, h("span", {}, label))));
  const body = rows.map(([at, label], row) =>
    h("tr", { "data-at": at }, h("th", { scope: "row" }, label), columns.map(([other], column) => cell(at, other, row, column))));
  return h("div.scrolls", { tabIndex: 0 }, h("table.grid", { id }, h("caption", {}, title), head, body));
}

function mask(id, title, entries, sees) {
  const cell = (row, column) =>
    sees(row, column) ? h("td.on", { "aria-label": t("sees", "可见") }) : h("td", { "aria-label": t("hidden", "不可见") });
  return grid(id, title, entries, entries, cell);
}

function factors({ tokens, order, cut }, sees) {
  const factor = (at) => {
    const given = upTo(tokens.length).filter((other) => sees.query(at, other)).map((other) => named(tokens[other]));
    return h("span.factor", { "data-at": at }, "p(", h("b", {}, named(tokens[at])), given.length > 0 && ` | ${given.join(" ")}`, ")");
  };
  return card(t("The factors", "因子分解"),
    t("Each target is predicted from the tokens before it in the order, wherever they stand in the text. With no context, the product of these factors is the probability of the whole text.",
      "每个目标词元由顺序中排在它前面的词元预测，不论它们在原文的哪一侧。没有上下文时，这些因子的乘积就是整句话的概率。"),
    h("p.factors", { id: "factors" }, order.slice(cut).map((at, step) => [step > 0 && h("span.times", {}, "×"), factor(at)])));
}

function masks({ tokens, order, cut }, sees) {
  const inPlace = tokens.map((token, at) => [at, named(token)]);
  const inOrder = order.map((at) => [at, `${named(tokens[at])} ${at + 1}`]);
  const [content, query] = [t("Content stream h", "内容流 h"), t("Query stream g", "查询流 g")];
  const targets = order.slice(cut || -Math.ceil(order.length / 3));
  const masked = inPlace.map(([at, token]) => [at, targets.includes(at) ? "[MASK]" : token]);
  return [
    card(t("The two streams' masks", "双流注意力掩码"),
      t("A row sees the filled columns. The content stream h sees its own token too. The query stream g does not, so it can predict that token.",
        "每一行能看到填色的列。内容流 h 也能看到自己；查询流 g 看不到自己，所以能用来预测这个词元。"),
      h("div.grids", {}, mask("content", content, inPlace, sees.content), mask("query", query, inPlace, sees.query))),
    card(t("The same order as shuffled input", "同一顺序，写成打乱的输入"),
      t("Feed the tokens in the order, each with its original position. The same masks become staircases, as in a left-to-right model, so a cache works.",
        "按顺序输入词元，并各自带上原来的位置。同样的掩码就变成阶梯形，和从左到右的模型一样，因此可以使用缓存。"),
      h("div.grids", {}, mask("shuffled-content", content, inOrder, sees.content), mask("shuffled-query", query, inOrder, sees.query))),
    card(t("Beside the other two objectives", "与另外两种目标对比"),
      t("An autoregressive model never sees the right side. A masked model sees both sides, but its targets are gone from the input, so none learns of another. A permutation has neither fault.",
        "自回归模型看不到右侧。掩码模型能看到两侧，但目标词元已从输入中去掉，彼此互不知情。排列语言模型没有这两个缺点。"),
      h("div.grids", {},
        mask("autoregressive", t("Autoregressive (GPT)", "自回归（GPT）"), inPlace, (row, column) => column <= row),
        mask("masked", t("Masked (BERT)", "掩码（BERT）"), masked, () => true),
        mask("permuted", t("Permutation (XLNet)", "排列（XLNet）"), inPlace, sees.content))),
  ];
}

function guesses({ order, cut, predictions }) {
  const row = ({ token, log_prob, best }, step) =>
    h("div.guesses", { "data-at": order[cut + step] - 1 },
      h("div.target", {}, h("b", {}, named(token)), bar(Math.exp(log_prob))),
      best.map((guess) => h(`div.guess.${guess.token === token ? "right" : ""}`, {}, named(guess.token), bar(guess.probability))));
  return card(t("What the model guesses", "模型的猜测"),
    t("Each target, its probability, and the likeliest tokens in its place. Move a token later in the order: it sees more, and is easier to guess.",
      "每个目标词元、它的概率，以及这个位置上最可能的词元。把一个词元往后移，它看到的更多，就更容易猜中。"),
    h("div.predictions", { id: "guesses" }, predictions.map(row)));
}

function attention({ order, cut, ids, predictions, attention: found }, controls) {
  const titles = {
    content_on_content: t("Content on content, q·k", "内容对内容 q·k"),
    content_on_position: t("Content on position, q·r", "内容对位置 q·r"),
    u_on_content: t("u on content, u·k", "u 对内容 u·k"),
    v_on_position: t("v on position, v·r", "v 对位置 v·r"),
    segment: t("Segment", "片段"),
    right_gate: t("Gate on the right side", "右侧门控"),
  };
  const rows = predictions.map(({ token }, step) => [order[cut + step] - 1, named(token)]);
  const columns = found.keys.map((key, at) => [at, named(key)]);
  const numbers = (id, title, values, shade) => grid(id, title, rows, columns, (_, __, row, column) =>
    found.visible[row][column]
      ? h("td.number", { "--shade": shade(values[row], row, column) }, values[row][column].toFixed(id === "weights" ? 2 : 1))
      : h("td"));
  const relative = (values, row, column) => Math.exp((values[column] - Math.max(...values.filter((_, at) => found.visible[row][at]))) / 2);
  return card(t(`Attention in layer ${found.layer}, head ${found.head}`, `第 ${found.layer} 层第 ${found.head} 个头的注意力`),
    [t("Each row predicts one target. Its weights are the softmax of the sum of the terms, in which only differences within a row count. ",
      "每一行预测一个目标词元。权重是各项之和的 softmax，只有同一行内的差值起作用。"),
    found.keys.length > ids.length && t("The last columns are placeholders: a model that was converted from a masked one sees a mask token in each gap, which tells it how wide the gap is.",
      "最后几列是占位符：由掩码模型转换而来的模型在每个空位上看到一个掩码词元，由此知道空位有多宽。")],
    controls,
    h("div.grids", {}, numbers("weights", t("Weights", "权重"), found.weights, (values, _, column) => values[column]),
      Object.entries(found.terms).map(([name, values]) => numbers(name, titles[name] ?? name, values, relative))));
}

/**
 * `state` has the text, its tokens, their order from 0, the cut, a layer and a head. `source` is where a model's view of
 * them comes from: `inspect(use)` calls `use` with what /api/explain gives, or with nothing if there is no model.
 */
export function ordersView(state, source) {
  const [sentence, chips, drawn, model, detail] = ["div.tokens", "div.tokens", "div.cards.halves", "div.cards", "div.cards"].map((spec) => h(spec));
  const slider = h("input", { type: "range", id: "cut", min: 0, oninput: () => change({ cut: Number(slider.value) }) });
  const box = textBox(t("A sentence", "一句话"), state, "text", 1, retokenise);

  function change(values) {
    Object.assign(state, values);
    draw();
    source.inspect(showModel);
  }

  function retokenise() {
    source.tokens(splitText(state.text), (tokens, isFixed) => {
      const isSame = tokens.length === state.order.length;
      const order = isFixed ? upTo(tokens.length) : isSame ? state.order : shuffled(tokens.length);
      change({ tokens, order, isFixed, cut: isSame ? state.cut : Math.floor(tokens.length / 2) });
    });
  }

  function move(at, place) {
    if (state.isFixed || place < 0 || place >= state.order.length || state.order[place] === at) return;
    change({ order: state.order.filter((other) => other !== at).toSpliced(place, 0, at) });
    chips.querySelector(`[data-at="${at}"]`).focus();
  }

  function chip(at, place) {
    const onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) event.preventDefault();
      if (step) move(at, place + step);
    };
    const kind = place < state.cut ? "context" : "";
    return h(`button.chip.${kind}`, { type: "button", "data-at": at, "data-place": place, onkeydown },
      named(state.tokens[at]), h("small", {}, at + 1));
  }

  // The row captures the pointer, since the chips are built anew at each move.
  let dragged = null;
  chips.id = "order";
  chips.onpointerdown = (event) => {
    dragged = event.target.closest(".chip")?.dataset.at ?? null;
    if (dragged !== null) chips.setPointerCapture(event.pointerId);
  };
  chips.onlostpointercapture = () => (dragged = null);
  chips.onpointermove = ({ clientX, clientY }) => {
    const over = dragged !== null && document.elementFromPoint(clientX, clientY)?.closest("#order .chip");
    if (!over) return;
    const { left, width } = over.getBoundingClientRect();
    const [from, to] = [state.order.indexOf(Number(dragged)), Number(over.dataset.place)];
    if (Math.abs(to - from) > 1 || to > from === clientX > left + width / 2) move(Number(dragged), to);
  };

  function draw() {
    const { tokens, order, cut } = state;
    const fits = tokens.length > 0 && tokens.length <= MOST_TOKENS;
    Object.assign(slider, { max: Math.max(0, tokens.length - 1), value: cut });
    put(sentence, fits && tokens.map((token, at) => h("span.word", { "data-at": at }, named(token))));
    put(chips, fits ? order.map((at, place) => [place === cut && h("span.cut", {}, "✂"), chip(at, place)])
      : h("p.note", {}, t(`Type 1 to ${MOST_TOKENS} tokens.`, `请输入 1 到 ${MOST_TOKENS} 个词元。`)));
    put(drawn, fits && [factors(state, visibility(state)), masks(state, visibility(state))]);
    for (const part of [model, detail]) part.classList.add("stale");
  }

  function showModel(found, shape) {
    const choice = (label, key, count) =>
      menu(label, upTo(count).map((n) => [n + 1, n + 1]), found.attention[key], (value) => change({ [key]: Number(value) }));
    const focused = detail.contains(document.activeElement) && document.activeElement.name;
    put(model, found && guesses(found));
    put(detail, found && attention(found, shape && h("div.controls", {}, choice(t("Layer", "层"), "layer", shape.layers), choice(t("Head", "头"), "head", shape.heads))));
    if (focused) detail.querySelector(`[name="${focused}"]`)?.focus();
    for (const part of [model, detail]) part.classList.remove("stale");
  }

  /** A target lights up what its query sees, and a token of the context the rest of the context. */
  function light(event) {
    const at = Number(event.target.closest?.("[data-at]")?.dataset.at ?? -1);
    const sees = visibility(state)[state.order.indexOf(at) < state.cut ? "content" : "query"];
    for (const element of view.querySelectorAll("[data-at]")) {
      const other = Number(element.dataset.at);
      element.classList.toggle("lit", other === at);
      element.classList.toggle("seen", at >= 0 && other !== at && sees(at, other));
    }
  }

  const reorder = (label, order) => button(label, () => state.isFixed || change({ order: order(state.tokens.length) }));
  const sample = (text) => button(text, () => {
    state.text = box.value = text;
    retokenise();
  }, { className: "quiet" });
  const view = h("div.cards", { onpointerover: light },
    card(t("Predict a text in any order", "按任意顺序预测一句话"),
      t("Drag the tokens into an order, or focus one and press ← or →. Point at a token to see what it sees. Those before the cut are context: they see each other, and are not predicted.",
        "拖动词元来排顺序，也可以选中后按 ← 或 →。指向一个词元，就能看到它能看到哪些词元。切分点之前的是上下文：它们彼此可见，不被预测。"),
      box, h("div.controls", {}, sample("New York is a city"), sample("北京欢迎你"), source.controls?.(retokenise)),
      h("div.lines", {}, h("span.note", {}, t("Text", "原文")), sentence, h("span.note", {}, t("Order", "顺序")), chips),
      h("div.controls", {}, field(t("Cut", "切分点"), slider), reorder(t("Shuffle", "随机"), shuffled),
        reorder(t("Left to right", "从左到右"), upTo), reorder(t("Right to left", "从右到左"), (n) => upTo(n).reverse())),
      source.status),
    model, drawn, detail);
  view.addEventListener("focusin", light);
  draw();
  retokenise();
  return view;
}
