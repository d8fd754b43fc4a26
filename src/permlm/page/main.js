// The served page: it asks which models were started, and shows a tab for each thing that they can do.
import { access, Asker, example, modelFor, modelMenu, send } from "./api.js";
import { button, card, field, h, kept, masthead, put, t } from "./dom.js";
import { fillView } from "./fill.js";
import { ordersView } from "./orders.js";
import { predictView } from "./predict.js";
import { proofreadView } from "./proofread.js";
import { surprisalView } from "./surprisal.js";

function servedOrders(models) {
  const first = example(models, "New York is a city", "北京欢迎你");
  const start = { text: first, tokens: first.split(first.includes(" ") ? " " : ""), order: [2, 3, 4, 0, 1], cut: 3 };
  const [state, asker] = [kept("orders", { ...start, model: "" }), new Asker()];
  let read; // the text and the model that the tokens are from
  return ordersView(state, {
    status: asker.status,
    controls: (onchange) => models.length > 0 && modelMenu(models, state, onchange, ["-", t("None: words", "不用模型：按词切分")]),
    tokens(words, use) {
      const [text, model] = [state.text, state.model !== "-" && words.length > 0 && modelFor(models, state.model, state.text)];
      read = null;
      asker.stop();
      if (!model) return use(words, false);
      asker.run(async (ask) => {
        const [{ tokens }] = await ask("explain", { text, model: model.name });
        read = { text, model };
        use(tokens, !model.reads_both_ways);
      });
    },
    inspect(use) {
      if (!read) return use();
      const { text, model } = read;
      const within = (chosen, count) => (chosen <= count ? chosen : undefined);
      const view = { layer: within(state.layer, model.layers), head: within(state.head, model.heads), top: 4 };
      asker.run(async (ask) => {
        const [found] = await ask("explain", { text, model: model.name, order: state.order.map((at) => at + 1), cut: state.cut, ...view });
        use(found, model);
      });
    },
  });
}

const VIEWS = [
  ["orders", () => t("Orders", "顺序"), "score", servedOrders],
  ["fill", () => t("Fill", "填空"), "fill", fillView],
  ["proofread", () => t("Proofread", "校对"), "correct", proofreadView],
  ["surprisal", () => t("Surprisal", "惊异度"), "score", surprisalView],
  ["predict", () => t("Predict", "预测"), "predict", predictView],
];

function unavailable(error) {
  const key = h("input", { type: "password", autocomplete: "off", oninput: () => (access.key = key.value.trim()) });
  key.onkeydown = (event) => event.key === "Enter" && draw();
  return card(t("No models yet", "还不能使用模型"), error.message,
    h("div.controls", {}, error.status === 401 && field(t("API key", "API 密钥"), key), button(t("Try again", "重试"), draw)));
}

let started;

async function draw() {
  try {
    started ??= (await (await send("models")).json()).results;
  } catch (error) {
    return put(document.body, masthead(draw), h("main", {}, unavailable(error)));
  }
  const able = (job) => started.filter((model) => model.jobs.includes(job));
  const views = VIEWS.filter(([name, , job]) => name === "orders" || able(job).length);
  const links = views.map(([name, label]) => h("a", { href: `#${name}` }, label()));
  const [built, main] = [[], h("main")]; // a view keeps its results while another is shown
  window.onhashchange = () => {
    const chosen = Math.max(0, views.findIndex(([name]) => location.hash === `#${name}`));
    const [, , job, build] = views[chosen];
    links.forEach((link, index) => link.setAttribute("aria-current", index === chosen && "page"));
    put(main, (built[chosen] ??= build(able(job))));
  };
  put(document.body, masthead(draw, h("nav", {}, links, h("a", { href: "docs" }, "API"))), main);
  window.onhashchange();
}

draw();
