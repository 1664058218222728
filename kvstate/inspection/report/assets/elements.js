// The few ways in which anything gets on the page. Text from the log goes only into text nodes.

const COLORS = {
  reused: "#2f9e63", evicted: "#d9482b", window: "#f08c2e", dropped: "#8c3b22",
  taken_over: "#e878a6", other_scope: "#8957d6", not_committed: "#e3b505", not_stored: "#2aa7b8",
  retracted: "#a39400", max_reuse: "#5f8a8b", partial_media: "#27408b", partial_block: "#3f6fd1",
  state_evicted: "#7a1f1f", no_state: "#c9a27e", blank: "#eef0f4",
  differs: "#b5179e", unknown: "#333a45", last_token: "#7d8796", never_seen: "#cfd5de",
  held: "#1f4fa8", idle: "#9dbdf0", host: "#e3a008",
};

const byId = (id) => document.getElementById(id);
const NUMBERS = new Intl.NumberFormat("en-US");
const count = (number) => NUMBERS.format(number);
// Halves go to the even digit, as in the terminal.
const tenths = new Intl.NumberFormat("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven" }).format;
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const percent = (part, whole) => (whole ? `${tenths((100 * part) / whole)}%` : "–");
const span = (start, end) => (end === start + 1 ? count(start) : `${count(start)}–${count(end - 1)}`);

function bytes(number) {
  const [unit, size] = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]].find(([, size]) => number >= size) ?? [];
  return unit ? `${tenths(number / size)} ${unit}` : `${number} B`;
}

function duration(ms) {
  for (const [unit, size] of [["d", 86400e3], ["h", 3600e3], ["min", 60e3]]) {
    if (ms >= 2 * size) return `${tenths(ms / size)} ${unit}`;
  }
  return ms >= 1000 || !ms ? `${tenths(ms / 1000)} s` : `${ms} ms`;
}

// The day, the time and its milliseconds, such as ["2026-12-01", "09:30:00", ".250"].
function clockOf(x, zone) {
  const offset = zone ? 0 : new Date(x).getTimezoneOffset() * 60e3;
  return new Date(x - offset).toISOString().match(/(.*)T(.{8})(.{4})/).slice(1);
}

// Control and direction characters are spelled out, so that a name cannot disguise its neighbours.
// Joiners stay where they can be part of an emoji or of a word.
const UNSEEN = /(?!(?<=[^\0-\x7f])[\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const visible = (text) => text.replace(UNSEEN, (c) => (c === "\n" ? "\\n" : `\\u{${c.codePointAt(0).toString(16)}}`));

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

const fill = (id, ...children) => byId(id).replaceChildren(...element("div", {}, ...children).childNodes);
const note = (...children) => element("p", { className: "quiet" }, ...children);

// A name keeps its own direction to itself, and one that is too long is cut by the browser.
const named = (text) => element("bdi", { className: "name", title: visible(text) }, text);

function labelled(label, color = COLORS[label]) {
  const swatch = element("i", { className: "swatch" });
  swatch.style.background = color;
  return element("span", {}, swatch, label);
}

const quoted = ({ before, own }) => element("span", { className: "quote" }, element("bdi", {}, before), element("mark", {}, element("bdi", {}, own)));

// `target` is the id of the section that the change is about, if that is another one.
function link(content, changes, target = null, key = JSON.stringify(changes)) {
  const node = element("a", { href: address.after(changes) }, content);
  node.dataset.key = key;
  node.onfocus = node.onpointerenter = () => { node.href = address.after(changes); };
  node.onclick = (click) => {
    if (click.ctrlKey || click.metaKey || click.shiftKey) return;
    click.preventDefault();
    report.go(changes, target);
  };
  return node;
}

const eventLink = (event) => link(String(event), { at: event }, "moment");
const requestLink = (log, id) => (id ? link(named(log.names[id]), { find: log.names[id] }, "found") : "–");
const scopeLink = (log, id) => (id < 0 ? "no request" : link(named(log.scopes[id]), { scope: id }));

// A column has a `title`, and a `value` to sort by, a `cell` to show, or both.
const numbers = (title, value) => ({ title, value, cell: (item) => count(value(item)), isNumber: true });
const amounts = (log, title, value) => ({ ...numbers(title, value), cell: (item) => log.amount(value(item)) });

// A sortable, paged table. It is one stop for Tab, and the arrow keys move within it.
function grid(id, view, columns, items, { sort = null, size = 10, current = () => false, empty = "None." } = {}) {
  if (!items.length) return note(empty);
  columns = columns.filter(Boolean);
  const order = view.asked[`${id}.sort`] ?? sort ?? "";
  const sorted = columns.find(({ title, value }) => value && title === order.replace(/^-/, ""));
  const sign = order.startsWith("-") ? -1 : 1;
  if (sorted) {
    items = items.map((item) => [sorted.value(item), item])
      .sort(([a], [b]) => sign * (a < b ? -1 : a > b ? 1 : 0)).map(([, item]) => item);
  }
  const last = Math.ceil(items.length / size), usual = Math.floor(Math.max(0, items.findIndex(current)) / size) + 1;
  const page = clamp(parseInt(view.asked[`${id}.page`]) || usual, 1, last);
  const heading = (column) => {
    const cell = element("th", { className: column.isNumber ? "number" : "", scope: "col" });
    if (column === sorted) cell.ariaSort = sign < 0 ? "descending" : "ascending";
    const next = ((column === sorted ? sign > 0 : column.isNumber) ? "-" : "") + column.title;
    cell.append(column.value ? link(column.title, { [`${id}.sort`]: next }, null, `${id} ${column.title}`) : column.title);
    return cell;
  };
  const line = (item) => element("tr", { className: current(item) ? "current" : "" }, columns.map((column) =>
    element("td", { className: column.isNumber ? "number" : column.kind ?? "" }, column.cell(item))));
  const shown = items.slice((page - 1) * size, page * size);
  const table = element("table", {}, element("thead", {}, element("tr", {}, columns.map(heading))), element("tbody", {}, shown.map(line)));
  const turns = Object.entries({ first: 1, previous: page - 1, next: page + 1, last })
    .filter(([, to]) => to !== page && to >= 1 && to <= last)
    .flatMap(([label, to]) => [" ", link(label, { [`${id}.page`]: to }, null, `${id} ${label}`)]);
  const place = `${span((page - 1) * size + 1, (page - 1) * size + shown.length + 1)} of ${count(items.length)}:`;
  const box = element("div", { className: "grid" }, element("div", { className: "rows" }, table), last > 1 ? note(place, turns) : []);
  box.dataset.grid = id;
  return withArrowKeys(box);
}

function withArrowKeys(box) {
  const links = [...box.querySelectorAll("a")];
  const rest = (at) => links.forEach((node) => { node.tabIndex = node === at ? 0 : -1; });
  rest(links[0]);
  box.addEventListener("focusin", ({ target }) => links.includes(target) && rest(target));
  box.onkeydown = (press) => {
    const from = links.indexOf(press.target), cell = press.target.closest("td, th");
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[press.key];
    if (from < 0 || !step || press.altKey) return;
    const ahead = step > 0 ? links.slice(from + 1) : links.slice(0, from).reverse();
    const otherRows = ahead.filter((node) => node.closest("tr") !== cell?.parentNode);
    const inColumn = otherRows.find((node) => node.closest("td, th")?.cellIndex === cell?.cellIndex);
    (/Up|Down/.test(press.key) ? inColumn ?? otherRows[0] : ahead[0])?.focus();
    press.preventDefault();
  };
  return box;
}
