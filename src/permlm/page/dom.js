// What every view is built from. Text only ever becomes a text node, so a user's text cannot become markup.

/** An element. `spec` is a tag and its classes, such as "p.note". A key that starts with -- is a CSS variable. */
export function h(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of Object.entries(properties)) {
    if (key.startsWith("--")) element.style.setProperty(key, value);
    else if (key.includes("-")) element.setAttribute(key, value);
    else element[key] = value;
  }
  return put(element, children);
}

/** Replace an element's content. Lists are flattened, and what is false or missing is left out. */
export function put(element, ...children) {
  const content = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child || child === 0) content.append(child);
  element.replaceChildren(content);
  return element;
}

/** Settings that outlast a reload, where the browser allows that. */
export function kept(name, defaults, area = "localStorage") {
  const key = `permlm.${name}`;
  const state = { ...defaults };
  try {
    Object.assign(state, JSON.parse(window[area].getItem(key)));
  } catch {
    // The defaults serve.
  }
  return new Proxy(state, {
    set(target, property, value) {
      target[property] = value;
      try {
        window[area].setItem(key, JSON.stringify(target));
      } catch {
        // The storage is full or switched off, so this lasts only until a reload.
      }
      return true;
    },
  });
}

export const settings = kept("settings", { language: navigator.language.startsWith("zh") ? "zh" : "en", theme: "" });

/** The wording for the chosen language. */
export const t = (english, chinese) => (settings.language === "zh" ? chinese : english);

export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`);

export const button = (label, onclick, properties = {}) => h("button", { type: "button", onclick, ...properties }, label);

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

export const card = (title, note, ...content) => h("section.card", {}, h("h2", {}, title), h("p.note", {}, note), content);

export const bar = (share) => h("span.bar", { "--share": share }, h("span", {}, percent(share)));

/** `options` are pairs of a value and its label. */
export function menu(label, options, value, onchange) {
  const entries = options.map(([own, text]) => h("option", { value: own, selected: String(own) === String(value) }, text));
  return field(label, h("select", { name: label, onchange: (event) => onchange(event.target.value) }, entries));
}

/** A box whose text is `state[key]`. `onpause` is called when the typing pauses. */
export function textBox(label, state, key, rows, onpause) {
  let timer;
  const box = h("textarea", { rows, value: state[key], spellcheck: false, dir: "auto", "aria-label": label });
  box.addEventListener("input", () => {
    state[key] = box.value;
    clearTimeout(timer);
    timer = setTimeout(onpause, 450);
  });
  return box;
}

export function download(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "text/plain;charset=utf-8" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

/** The page's top, with the switches for its language and its colours. `redraw` builds the page again. */
export function masthead(redraw, ...between) {
  const isDark = settings.theme ? settings.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  document.documentElement.lang = t("en", "zh-Hans");
  document.documentElement.dataset.theme = settings.theme;
  const change = (key, value) => () => {
    settings[key] = value;
    redraw();
    document.getElementById(key).focus();
  };
  return h("header", {}, h("h1", {}, "permlm"), between, h("div.switches", {},
    button(t("中文", "English"), change("language", t("zh", "en")), { id: "language" }),
    button(isDark ? t("Light", "浅色") : t("Dark", "深色"), change("theme", isDark ? "light" : "dark"), { id: "theme" })));
}
