// The Orders view as one file. It holds a model's answers for the order that it was written with.
import { h, masthead, put, t } from "./dom.js";
import { ordersView } from "./orders.js";

const { text, explained } = JSON.parse(document.getElementById("explained").textContent);
const written = { tokens: explained.tokens, order: explained.order.map((position) => position - 1), cut: explained.cut };
const current = { text, ...written };

function drawAlone() {
  const status = h("p.status", { role: "status" });
  const source = {
    status,
    tokens: (words, use) => use(current.text === text ? written.tokens : words, false),
    inspect(use) {
      const isSame = Object.keys(written).every((key) => String(written[key]) === String(current[key]));
      use(isSame && explained.predictions && explained);
      put(status, !isSame && explained.predictions && t("This file has the model's guesses for its first order only. permlm serve has them for any.",
        "这个文件只保存了模型在最初顺序下的猜测。用 permlm serve 可以看任意顺序。"));
    },
  };
  put(document.body, masthead(drawAlone), h("main", {}, ordersView(current, source)));
}

drawAlone();
