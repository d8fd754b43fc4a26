// Proofreading. The checked text stays as it was, and each finding holds the user's decision, so any can be undone.
import { Asker, example, modelMenu, modelName } from "./api.js";
import { button, card, download, field, h, kept, put, t, textBox } from "./dom.js";

const LAYOUTS = { md: "markdown", markdown: "markdown", tex: "latex", html: "html", htm: "html", srt: "subtitles", vtt: "subtitles" };
const KINDS = {
  spelling: "拼写", "unknown word": "生词", "missing space": "缺空格", "extra space": "多余空格", "capital letter": "大小写",
  "confused word": "易混词", "word form": "词形", agreement: "单复数", apostrophe: "撇号", "missing hyphen": "缺连字符", "word order": "词序",
  "doubled word": "重复的词", "run-on sentence": "断句", "wrong character": "错别字", "wrong word": "错词",
  "missing character": "漏字", "extra character": "多字", "doubled character": "重复的字", "character order": "字序",
  wrong: "用错", missing: "缺", extra: "多余", article: "冠词", preposition: "介词", verb: "动词", pronoun: "代词", comma: "逗号",
};
const kindOf = ({ kind }) => t(kind, KINDS[kind] ?? kind.split(" ").map((word) => KINDS[word] ?? word).join(""));

export function proofreadView(models) {
  const text = example(models,
    "I definately recieved your letter, but it was longer then I expected. My sister have read it too.\n\nWe will answer it in the the morning.",
    "今天天汽很好，我们去工园散步。\n\n这项政策提高了企业的极积性。");
  const state = kept("proofread", { text, model: "", name: "document.txt", terms: [] });
  const [asker, shown, list] = [new Asker(), h("div.text.document", { id: "document", dir: "auto" }), h("div.findings", { id: "findings" })];
  const box = textBox(t("A document", "文档"), state, "text", 6, check);
  const undo = button(t("Undo", "撤销"), () => history.pop()());
  const terms = h("p.note");
  let [characters, findings, history] = [[], [], []];

  function check() {
    [characters, findings, history] = [[...state.text], [], []];
    draw();
    const body = { text: state.text, model: modelName(models, state), protect: state.terms, layout: LAYOUTS[state.name.split(".").pop().toLowerCase()] };
    asker.run(async (_, stream) => {
      for await (const { edits, suggestions } of stream("correct/stream", body)) {
        findings.push(...edits.map((edit) => ({ ...edit, isSure: true })), ...suggestions);
        findings.sort((a, b) => a.start - b.start || a.end - b.end);
        if (edits.length + suggestions.length) draw();
      }
    });
  }

  /** The text in parts, with those findings that `part` gives something for. Of two that overlap, the first counts. */
  function withFindings(part) {
    let done = 0;
    const parts = findings.flatMap((finding) => {
      const own = finding.start >= done ? part(finding) : undefined;
      if (own === undefined) return [];
      const before = characters.slice(done, finding.start).join("");
      done = finding.end;
      return [before, own];
    });
    return [...parts, characters.slice(done).join("")];
  }

  /** `choice` gives a finding's new text, or null to leave it as it is. */
  function decide(own, choice, term) {
    const [before, place] = [state.terms, [...list.children].findIndex((item) => item.contains(document.activeElement))];
    const apply = (choose, protectedTerms) => {
      if (state.text !== result()) return check(); // something was typed meanwhile, which must not be lost
      for (const finding of own) finding.choice = choose(finding);
      state.terms = protectedTerms;
      state.text = box.value = result();
      draw();
    };
    history.push(() => apply(() => undefined, before));
    apply(choice, term ? [...before, term] : before);
    if (place >= 0) (list.children[Math.min(place, list.children.length - 1)]?.querySelector("button") ?? undo).focus();
  }

  const result = () => withFindings((finding) => finding.choice ?? undefined).join("");
  const open = () => findings.filter((finding) => finding.choice === undefined);

  function item(finding) {
    const word = finding.old.trim();
    const accept = (choice, number) => button(choice.trim() || t("Remove", "删除"), () => decide([finding], () => choice),
      { className: number ? "" : "primary", "aria-label": t(`Accept: ${choice.trim() || "remove"}`, `接受：${choice.trim() || "删除"}`) });
    const around = (start, end) => characters.slice(Math.max(0, start), end).join("");
    return (finding.item = h(`div.finding.${finding.isSure ? "sure" : ""}`, {},
      h("p.note", {}, kindOf(finding), !finding.isSure && t(" (suggestion)", "（建议）")),
      h("p", {}, around(finding.start - 16, finding.start), h("mark", {}, finding.old || "‸"), around(finding.end, finding.end + 16)),
      h("div.controls", {}, [finding.new, ...finding.alternatives].filter((choice) => choice !== finding.old).map(accept),
        button(t("Reject", "拒绝"), () => decide([finding], () => null), { className: "quiet" }),
        word && button(t("Protect", "加入词表"), () => decide(open().filter((other) => other.old.trim() === word), () => null, word), { className: "quiet" }))));
  }

  function draw() {
    put(list, open().map(item));
    put(shown, withFindings((finding) => {
      if (finding.choice !== undefined) return finding.choice === null ? undefined : h("ins", {}, finding.choice);
      const onclick = () => finding.item.querySelector("button").focus();
      return h(`mark.${finding.isSure ? "sure" : ""}`, { onclick, title: kindOf(finding) }, finding.old || "‸");
    }));
    undo.disabled = !history.length;
    put(terms, state.terms.length > 0 && [t("Protected: ", "词表："), state.terms.map((term) => button(`${term} ×`, () => {
      state.terms = state.terms.filter((other) => other !== term);
      check();
    }, { className: "quiet" }))]);
  }

  async function read({ target }) {
    const [file] = target.files;
    try {
      state.text = box.value = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(await file.arrayBuffer());
      state.name = file.name;
      check();
    } catch {
      asker.show("failed", t(`${file.name} is not text in UTF-8. Paste its text, or use permlm correct.`, `${file.name} 不是 UTF-8 文本。请粘贴文字，或使用 permlm correct。`));
    }
    target.value = "";
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(state.text);
      asker.show("done", t("Copied.", "已复制。"));
    } catch {
      box.select();
      asker.show("failed", t("The browser does not allow that here. The text is selected: press Ctrl+C.", "浏览器不允许自动复制。文字已选中，请按 Ctrl+C。"));
    }
  }

  check();
  return h("div.cards", {},
    card(t("Proofread", "校对"),
      t("Paste a text, or open plain text, Markdown, LaTeX, HTML or subtitles. A red underline is a sure edit, and a dotted one a suggestion. Nothing changes until you accept it.",
        "粘贴文字，或打开纯文本、Markdown、LaTeX、HTML 或字幕文件。红色下划线是有把握的修改，虚线是建议。接受之前不会改动任何内容。"),
      box,
      h("div.controls", {}, field(t("Open", "打开"), h("input", { type: "file", onchange: read })), modelMenu(models, state, check)),
      h("div.controls", {},
        button(t("Accept the sure edits", "接受有把握的修改"), () => decide(open().filter((finding) => finding.isSure), (finding) => finding.new)),
        undo, button(t("Copy", "复制"), copy), button(t("Save", "保存"), () => download(state.name, state.text))),
      terms, asker.status, h("div.columns", {}, shown, list)));
}
