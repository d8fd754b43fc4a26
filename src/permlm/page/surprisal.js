// How surprising each word is, in one reading or in two side by side.
import { Asker, example, modelMenu, modelName } from "./api.js";
import { bar, button, card, download, h, kept, menu, put, t, textBox } from "./dom.js";

const DARKEST = 20; // bits

/** A cell that a spreadsheet shows as text, and never runs as a formula. */
const cell = (value) => (typeof value === "number" ? value : `"${value.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`);

function table(readings) {
  const rows = readings.flatMap(({ model, score }) =>
    score.words.map((word, index) => [model, score.method, index + 1, word.word, word.start, word.end, word.surprisal]));
  const lines = [["model", "method", "word_number", "word", "start", "end", "surprisal"], ...rows].map((row) => row.map(cell).join(","));
  return `\ufeff${lines.join("\r\n")}\r\n`;
}

function reading(title, { text, words, tokens, log_prob }) {
  const [characters, detail] = [[...text], h("div.expected", { "aria-live": "polite" })];
  function explain(word, element) {
    for (const other of elements) other.classList.toggle("lit", other === element);
    const own = tokens.filter((token) => token.end > word.start && token.start < word.end);
    put(detail, h("p", {}, h("b", {}, word.word), t(` costs ${word.surprisal.toFixed(1)} bits. The model expected:`, ` 的惊异度是 ${word.surprisal.toFixed(1)} 比特。模型预期的是：`)),
      h("div.predictions", {}, own.map((token) => h("div.guesses", {},
        h("div.target", {}, h("b", {}, characters.slice(token.start, token.end).join("")), bar(Math.exp(token.log_prob))),
        token.best.map((guess) => h("div.guess", {}, guess.text.trim() || "␣", bar(Math.exp(guess.log_prob))))))));
  }
  const elements = words.map((word) => {
    const show = (event) => explain(word, event.target);
    return h("span.shaded", { "--shade": Math.min(1, word.surprisal / DARKEST), tabIndex: 0, onpointerover: show, onfocus: show }, word.word);
  });
  const worst = words.reduce((best, word, index) => (word.surprisal > words[best].surprisal ? index : best), 0);
  if (words.length) explain(words[worst], elements[worst]);
  const bits = (-log_prob / Math.LN2).toFixed(1);
  return card(title, t(`${bits} bits in all.`, `共 ${bits} 比特。`),
    h("p.text", { dir: "auto" }, words.map((word, index) => [characters.slice(words[index - 1]?.end ?? 0, word.start).join(""), elements[index]])), detail);
}

export function surprisalView(models) {
  const text = example(models, "The old man the boats, while the young ones wait on the shore.", "他每天早上都去公园跑步，然后回家吃键盘。");
  const state = kept("surprisal", { text, model: "", method: "forward", beside: models[0].reads_both_ways ? "method:backward" : "" });
  const methods = { forward: t("Left to right", "从左到右"), backward: t("Right to left", "从右到左"), pseudo: t("Both sides", "两侧") };
  const [asker, shown] = [new Asker(), h("div.columns", { id: "readings" })];
  const save = button(t("Download the table", "下载表格"), () => download("surprisal.csv", table(readings)));
  let readings = [];

  function score() {
    const first = { model: modelName(models, state), method: state.method };
    const [, key, value] = state.beside.match(/^(\w+):(.*)/) ?? [];
    shown.classList.add("stale");
    save.disabled = true;
    asker.run(async (ask) => {
      readings = await Promise.all([first, ...(key ? [{ ...first, [key]: value }] : [])].map(async (how) =>
        ({ ...how, score: (await ask("score", { texts: [state.text], per_word: true, per_token: true, top: 5, end: false, ...how }))[0] })));
      put(shown, readings.map((own) => reading(`${own.model} · ${methods[own.method]}`, own.score))).classList.remove("stale");
      save.disabled = false;
    });
  }

  const choose = (label, key, options) => menu(label, options, state[key], (value) => {
    state[key] = value;
    score();
  });
  const others = [["", t("Nothing", "不比较")], ...Object.entries(methods).map(([name, label]) => [`method:${name}`, label]),
    ...(models.length > 1 ? models.map(({ name }) => [`model:${name}`, name]) : [])];
  if (!others.some(([value]) => value === state.beside)) state.beside = "";
  score();
  return h("div.cards", {},
    card(t("Surprisal", "惊异度"),
      t("The darker a word, the less the model expected it. Each bit halves the probability. Point at a word to see what was expected in its place.",
        "颜色越深，这个词越出乎模型的意料；每多一比特，概率减半。指向一个词，可以看到模型在那里预期的是什么。"),
      textBox(t("A text", "一段文字"), state, "text", 3, score),
      h("div.controls", {}, choose(t("Read", "方向"), "method", Object.entries(methods)), choose(t("Compare with", "对比"), "beside", others),
        modelMenu(models, state, score), save),
      asker.status),
    shown);
}
