// Asking the server. Each view has one `Asker`, which shows its waiting and its errors.
import { h, kept, menu, put, t } from "./dom.js";

export const access = kept("access", { key: "" }, "sessionStorage");

export async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(access.key && { Authorization: `Bearer ${access.key}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(`api/${path}`, { method, headers, signal, body: JSON.stringify(body) }).catch(() => {
    throw new Error(t("The server does not answer. Is permlm serve still running?", "服务器没有响应。permlm serve 还在运行吗？"));
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({ error: { message: response.statusText } }));
  throw Object.assign(new Error(refusal.error.message), { status: response.status });
}

export class Asker {
  status = h("p.status", { role: "status" });
  #latest;

  /** Run `work`, which asks through the two functions that it is given. A newer run ends it, so a late reply is dropped. */
  async run(work) {
    this.stop();
    const { signal } = (this.#latest = new AbortController());
    const notices = [];
    const opened = (reply) => {
      signal.throwIfAborted();
      if (reply.error) throw new Error(reply.error.message);
      notices.push(...(reply.notices ?? []));
      return reply.results;
    };
    const ask = async (path, body) => opened(await (await send(path, body, signal)).json());
    async function* stream(path, body) {
      const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", part; !(part = await reader.read()).done; ) {
        const lines = (rest + part.value).split("\n");
        rest = lines.pop();
        for (const line of lines) yield* opened(JSON.parse(line));
      }
    }
    this.show("waiting", t("Working…", "正在计算…"));
    try {
      await work(ask, stream);
      if (!signal.aborted) this.show("done", [...new Set(notices)].join(" "));
    } catch (error) {
      if (!signal.aborted) this.show("failed", error.message);
    }
  }

  stop() {
    this.#latest?.abort();
    this.show("done", "");
  }

  show(state, message) {
    this.status.dataset.state = state;
    put(this.status, message);
  }
}

/** The model that the user chose; or else the first that knows the text's language, if there is one. */
export function modelFor(models, name, text) {
  const count = (pattern) => text.replaceAll(/<mask[^>]*>/g, "").match(pattern)?.length ?? 0;
  const language = count(/\p{Script=Han}/gu) > count(/\p{Script=Latin}+/gu) ? "zh" : "en";
  return models.find((model) => model.name === name) ?? models.find((model) => model.languages.includes(language));
}

export const modelName = (models, state) => (modelFor(models, state.model, state.text) ?? models[0]).name;

export function modelMenu(models, state, onchange, ...more) {
  const options = [["", t("By language", "按语言选择")], ...models.map(({ name }) => [name, name]), ...more];
  return options.length > 2 && menu(t("Model", "模型"), options, state.model, (name) => {
    state.model = name;
    onchange();
  });
}

/** An example in the page's language, if a model knows that, and else in the other. */
export function example(models, english, chinese) {
  const knows = (language) => models.some((model) => model.languages.includes(language));
  return t(knows("en") ? english : chinese, knows("zh") ? chinese : english);
}
