// A fine-tuned model's prediction, whatever its task.
import { Asker, example } from "./api.js";
import { bar, card, field, h, kept, menu, put, t, textBox } from "./dom.js";

function shownValue(name, value) {
  if (Array.isArray(value)) return value.length ? value.map((own) => h("div", {}, shownValue(name, own))) : "–";
  if (value && typeof value === "object") {
    const entries = Object.entries(value);
    return name === "probabilities"
      ? entries.sort((a, b) => b[1] - a[1]).map(([label, share]) => h("div.guess", {}, label, bar(share)))
      : entries.map(([key, own]) => [h("span.note", {}, ` ${key} `), shownValue(key, own)]);
  }
  return typeof value === "number" && !Number.isInteger(value) ? value.toPrecision(4) : String(value);
}

/** The fields of an input, each with its label and an example. */
function fieldsOf(model) {
  const passage = example([model], "The film was short, and I enjoyed every minute of it.", "这部电影很短，但每一分钟都很精彩。");
  const question = ["question", t("Question", "问题"), example([model], "How long was the film?", "这部电影长吗？")];
  const context = ["context", t("Passage", "文章"), passage];
  if (model.task === "qa") return [question, context];
  if (model.task === "choice") return [question, context, ["options", t("Options, one on each line", "选项，每行一个"), example([model], "short\nlong", "短\n长")]];
  const columns = model.text_columns?.length > 1 ? model.text_columns : [t("Text", "文字")];
  return columns.map((label, index) => [`text${index}`, label, passage]);
}

export function predictView(models) {
  const [choice, view] = [kept("predict", { model: "" }), h("div.cards")];
  function draw() {
    const model = models.find(({ name }) => name === choice.model) ?? models[0];
    const [fields, asker, shown] = [fieldsOf(model), new Asker(), h("dl", { id: "prediction" })];
    const state = kept(`predict.${model.name}`, Object.fromEntries(fields.map(([key, , text]) => [key, text])));
    const predict = () => asker.run(async (ask) => {
      const values = fields.map(([key]) => [key, key === "options" ? state[key].split("\n").filter(Boolean) : state[key]]);
      const input = "question" in state ? Object.fromEntries(values) : values.length > 1 ? values.map(([, text]) => text) : values[0][1];
      shown.classList.add("stale");
      const [found] = await ask("predict", { texts: [input], model: model.name });
      put(shown, Object.entries(found).map(([name, value]) => [h("dt", {}, name), h("dd", {}, shownValue(name, value))])).classList.remove("stale");
    });
    const choose = (name) => {
      choice.model = name;
      draw();
    };
    put(view, card(t("Predict", "预测"), t(`${model.name} was fine-tuned for the task “${model.task}”.`, `${model.name} 针对“${model.task}”任务做过微调。`),
      models.length > 1 && menu(t("Model", "模型"), models.map(({ name }) => [name, name]), model.name, choose),
      fields.map(([key, label]) => field(label, textBox(label, state, key, 2, predict))), asker.status, shown));
    predict();
  }
  draw();
  return view;
}
