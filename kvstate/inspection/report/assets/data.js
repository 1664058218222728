"use strict";
// Unpacking the data, and the few ways in which anything gets on the page. Text from the log goes
// only into text nodes.

async function loadData() {
  const data = { event: {}, range: {}, change: {}, strand: {} };
  for (const part of document.querySelectorAll("script[data-name]")) {
    const bytes = await inflate(part.textContent);
    const [table, column] = part.dataset.name.split(".");
    if (column) data[table][column] = unpackColumn(bytes);
    else Object.assign(data, JSON.parse(new TextDecoder().decode(bytes)));
    part.remove();
  }
  return data;
}

async function inflate(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// The inverse of `_packed` in page.py.
function unpackColumn(planes) {
  const column = new Float64Array(planes.length / 8);
  const bytes = new Uint8Array(column.buffer);
  for (let plane = 0, from = 0; plane < 8; plane++) {
    for (let to = plane; to < bytes.length; to += 8) bytes[to] = planes[from++];
  }
  for (let i = 1; i < column.length; i++) column[i] += column[i - 1];
  return column;
}

// How many of the sorted values are at most `value`.
function countUpTo(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const span = (start, end) => (end === start + 1 ? count(start) : `${count(start)}–${count(end - 1)}`);

function bytes(number) {
  const [unit, size] = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]].find(([, size]) => number >= size) ?? [];
  return unit ? `${(number / size).toFixed(1)} ${unit}` : `${number} B`;
}

function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 2 * size) return `${+(seconds / size).toFixed(1)} ${unit}`;
  }
  return seconds >= 1 || !seconds ? `${+seconds.toFixed(1)} s` : `${+(seconds * 1000).toPrecision(3)} ms`;
}

// Control and direction characters are spelled out, so that a name cannot disguise its neighbours.
const visible = (text) => text.replace(/[\p{Cc}\p{Cf}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

const link = (text, onclick) => element("button", { className: "link", type: "button", onclick }, text);

function table(columns, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th", columns), ...rows.map((row) => line("td", row)));
}

function labelled(label, color) {
  const swatch = element("i", { className: "swatch" });
  swatch.style.background = color;
  return element("span", {}, swatch, label);
}
