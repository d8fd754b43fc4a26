// Filling gaps, and replaying how a filling was decoded.
import { Asker, example, modelMenu, modelName } from "./api.js";
import { bar, button, card, h, kept, menu, percent, put, t, textBox } from "./dom.js";

/** The text, with each of the steps' spans made by `mark`. Offsets count characters, not UTF-16 units. */
function marked({ text, steps }, mark) {
  const characters = [...text];
  let done = 0;
  const parts = steps.toSorted((a, b) => a.index - b.index).map((step) => [
    characters.slice(done, step.start).join(""),
    mark(characters.slice(step.start, (done = step.end)).join(""), steps.indexOf(step)),
  ]);
  return [parts, characters.slice(done).join("")];
}

function replay(filling) {
  const [shown, said] = [h("p.text", { id: "replay" }), h("p.note", { "aria-live": "polite" })];
  const count = filling.steps.length;
  let timer;
  const slider = h("input", { type: "range", min: 0, max: count, "aria-label": t("Step", "步骤"), oninput: () => show(Number(slider.value)) });
  function show(done, goesOn = false) {
    clearTimeout(timer);
    slider.value = done;
    put(shown, marked(filling, (text, step) =>
      h(`span.slot.${step < done ? "filled" : ""}.${step === done - 1 ? "latest" : ""}`, {}, step < done ? text : "?", h("small", {}, step + 1))));
    const step = filling.steps[done - 1];
    put(said, step
      ? t(`Step ${done} of ${count}: “${step.token.trim()}” had a probability of ${percent(step.probability)}.`,
        `第 ${done} 步（共 ${count} 步）：“${step.token.trim()}”的概率是 ${percent(step.probability)}。`)
      : t("Nothing is filled in yet.", "还没有填入任何词元。"));
    if (goesOn && done < count) timer = setTimeout(() => show(done + 1, true), 900);
  }
  show(count);
  return card(t("How it was decoded", "解码过程"),
    t("The small numbers give the order. Each token is chosen from the text around the gaps and the tokens before it in that order.",
      "小数字表示顺序。每个词元都是根据空位周围的文字和之前填入的词元选出的。"),
    shown, h("div.controls", {}, button(t("Replay", "重放"), () => show(0, true)), slider), said);
}

export function fillView(models) {
  const text = example(models, "I rec<mask:?> your letter, and will <mask:?> as soon as I can.", "今天天气很好，我们去<mask:2>散步，然后回家<mask:2>。");
  const state = kept("fill", { text, order: "left", model: "" });
  const [asker, found, replayed] = [new Asker(), h("div.fillings", { id: "fillings" }), h("div.cards")];
  const box = textBox(t("A text with gaps", "带空位的文字"), state, "text", 3, fill);

  function fill() {
    if (!/<mask|\[MASK/.test(state.text)) {
      asker.stop();
      return [found, replayed].forEach((part) => put(part));
    }
    found.classList.add("stale");
    asker.run(async (ask) => {
      const [fillings] = await ask("fill", { texts: [state.text], order: state.order, model: modelName(models, state) });
      const choose = (chosen) => {
        rows.forEach((row, index) => row.setAttribute("aria-pressed", index === chosen));
        put(replayed, replay(fillings[chosen]));
      };
      const rows = fillings.map((filling, index) =>
        button([bar(filling.share), h("span.text", {}, marked(filling, (own) => h("b", {}, own)))], () => choose(index)));
      put(found, rows).classList.remove("stale");
      choose(0);
    });
  }

  const insert = (label, gap) => button(label, () => {
    const selected = box.value.slice(box.selectionStart, box.selectionEnd);
    const [before, after] = selected.trim() ? [selected.match(/^\s*/)[0], selected.match(/\s*$/)[0]] : ["", ""];
    box.setRangeText(before + gap + after, box.selectionStart, box.selectionEnd, "end");
    box.focus();
    state.text = box.value;
    fill();
  });
  const orders = [["left", t("From the left", "从左到右")], ["right", t("From the right", "从右到左")],
    ["confident", t("Surest first", "最有把握的先填")], ["random", t("At random", "随机")]];
  fill();
  return h("div.cards", {},
    card(t("Fill gaps", "填空"),
      t("Select some words and hide them, or type a gap: <mask> is one token, <mask:3> three, and <mask:?> a few words. Letters that touch a gap belong to its word.",
        "选中一些词并隐藏，或直接输入空位：<mask> 是一个词元，<mask:3> 是三个，<mask:?> 是长度不定的几个词。紧挨空位的字母属于同一个单词。"),
      box,
      h("div.controls", {}, insert(t("Hide the selection", "隐藏选中的文字"), "<mask:?>"), insert(t("One token", "一个词元"), "<mask>"),
        insert(t("Is anything missing?", "这里缺字吗？"), "<mask:0-2>"),
        menu(t("Order", "顺序"), orders, state.order, (order) => {
          state.order = order;
          fill();
        }),
        modelMenu(models, state, fill)),
      asker.status, found),
    replayed);
}
