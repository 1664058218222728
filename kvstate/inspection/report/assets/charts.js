// The two charts. They share their steps, and a click, a drag or the keys select some as the period.

const CHART = { height: 190, left: 70, right: 10, top: 8, bottom: 22 };
const ROUND_TIMES = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500], ...[1, 2, 5, 10, 15, 30].flatMap((n) => [n * 1e3, n * 60e3]),
  ...[1, 2, 3, 6, 12, 24].map((hours) => hours * 3600e3),
].sort((a, b) => a - b);
const LEAST_STEPS = 24, REQUESTS_PER_STEP = 12, LEAST_STEP_PIXELS = 5, TICK_PIXELS = 90;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundSize(log, least) {
  if (log.hasTime) return ROUND_TIMES.find((size) => size >= least) ?? Math.ceil(least / 86400e3) * 86400e3;
  const power = 10 ** Math.floor(Math.log10(Math.max(1, least)));
  return [1, 2, 5, 10].map((n) => n * power).find((size) => size >= least);
}

// A stretch of a chart in words, such as "09:30:00–09:30:10".
function stretchText(log, view, from, to) {
  if (!log.hasTime) return `events ${span(from, Math.max(to, from + 1))}`;
  const [[day, time, ms], [lastDay, lastTime, lastMs]] = [clockOf(from, view.zone), clockOf(to, view.zone)];
  if (day !== lastDay) return `${day} ${time} – ${lastDay} ${lastTime}`;
  return to - from < 1000 ? `${time}${ms}–${lastTime}${lastMs}` : `${time}–${lastTime}`;
}

class Chart {
  constructor(id, log, view, top, yLabel) {
    Object.assign(this, { log, view, top, box: byId(id) });
    this.width = this.box.clientWidth;
    const room = this.width - CHART.left - CHART.right, [first, end] = rowsBetween(log.request, view.from, view.to);
    const [from, to] = [log.xOf(view.from), log.xOf(view.to - 1) + 1];
    const wanted = Math.min(room / LEAST_STEP_PIXELS, Math.max(LEAST_STEPS, (end - first) / REQUESTS_PER_STEP));
    const size = roundSize(log, (to - from) / Math.max(1, wanted));
    const edges = range(Math.floor(from / size), Math.ceil(to / size) + 1).map((n) => n * size);
    this.steps = edges.slice(1).map((edge, i) =>
      ({ from: edges[i], to: edge, start: log.eventFrom(edges[i]), stop: log.eventFrom(edge) }));
    this.x = (value) => CHART.left + clamp((value - edges[0]) / (edges.at(-1) - edges[0]), 0, 1) * room;
    this.stepAt = (pixel) => clamp(Math.floor(((pixel - CHART.left) / room) * this.steps.length), 0, this.steps.length - 1);
    this.layers = shape("g", { "shape-rendering": "crispEdges" });
    this.cursor = shape("rect", { class: "cursor" });
    this.marks = shape("g", {});
    this.tip = element("div", { className: "tip", hidden: true, role: "status" });
    const picture = shape("svg", { width: this.width, height: CHART.height, "aria-hidden": true },
      this.layers, ...this.axes(edges[0], edges.at(-1), room, yLabel), this.marks, this.cursor);
    this.box.replaceChildren(picture, this.tip);
    this.listen();
  }

  y(value) {
    return CHART.height - CHART.bottom - (value / this.top) * (CHART.height - CHART.bottom - CHART.top);
  }

  axes(from, to, room, yLabel) {
    const { log, view } = this, size = roundSize(log, (to - from) / Math.max(2, room / TICK_PIXELS));
    const xLabel = (x) => {
      if (!log.hasTime) return count(x);
      const [day, time, ms] = clockOf(x, view.zone);
      if (size >= 86400e3 || time + ms === "00:00:00.000") return day.slice(5);
      return size >= 60e3 ? time.slice(0, 5) : size >= 1000 ? time : time + ms;
    };
    const ticks = range(Math.ceil(from / size), Math.floor(to / size) + 1).map((n) => n * size);
    return [
      ...[0, 0.25, 0.5, 0.75, 1].flatMap((share) => [
        shape("path", { d: `M${CHART.left} ${this.y(share * this.top)}h${room}`, stroke: "#0002" }),
        shape("text", { x: CHART.left - 5, y: this.y(share * this.top) + 4, "text-anchor": "end" }, yLabel(share * this.top)),
      ]),
      ...ticks.flatMap((x) => [
        shape("path", { d: `M${this.x(x)} ${this.y(0)}v4`, stroke: "#0006" }),
        shape("text", { x: Math.min(this.x(x), this.width - 4 * xLabel(x).length), y: CHART.height - 4, "text-anchor": "middle" }, xLabel(x)),
      ]),
    ];
  }

  // A bar is [its left pixel, its right one, a value for each name].
  stack(names, bars) {
    names.forEach((name, layer) => {
      const boxes = bars.filter(([, , values]) => values[layer]).map(([left, right, values]) => {
        const below = total(values.slice(0, layer));
        return `M${left} ${this.y(below)}H${right}V${this.y(below + values[layer])}H${left}z`;
      });
      this.layers.append(shape("path", { d: boxes.join(""), fill: COLORS[name], "data-name": name }));
    });
    fill(`${this.box.id}-legend`, names.map((name) => labelled(name)));
  }

  band(left, right) {
    return { x: left, width: Math.max(3, right - left), y: CHART.top, height: this.y(0) - CHART.top };
  }

  mark(view) {
    const { log } = this, isShown = (start, stop) => start < view.to && stop > view.from;
    this.marks.replaceChildren();
    if (view.hasPeriod && isShown(view.start, view.stop)) {
      const band = this.band(this.x(log.xOf(view.start)), this.x(log.xOf(view.stop - 1) + 1));
      this.marks.append(shape("rect", { class: "selection", ...band }));
    }
    if (isShown(view.at, view.at + 1)) {
      this.marks.append(shape("path", { class: "at", d: `M${this.x(log.xOf(view.at))} 2V${this.y(0)}` }));
    }
  }

  // The steps from `anchor` to `step` are under the pointer, or under the keys' cursor.
  point(step, anchor = step) {
    Object.assign(this, { step, anchor });
    const [first, last] = [this.steps[Math.min(step, anchor)], this.steps[Math.max(step, anchor)]];
    this.stretch = { from: first.from, to: last.to, start: first.start, stop: last.stop };
    const band = this.band(this.x(first.from), this.x(last.to));
    for (const [name, value] of Object.entries(band)) this.cursor.setAttribute(name, value);
    const lines = [element("b", {}, stretchText(this.log, this.view, first.from, last.to)), ...this.describe(this.stretch)];
    this.tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
    this.tip.hidden = false;
    const x = this.x(this.steps[step].from), width = this.tip.offsetWidth;
    this.tip.style.left = `${clamp(x > this.width / 2 ? x - width - 12 : x + 24, 0, this.width - width)}px`;
  }

  leave() {
    this.tip.hidden = true;
    this.cursor.setAttribute("width", 0);
  }

  select() {
    const { log, view, stretch: { start, stop } } = this;
    if (start === stop) return report.go({ at: Math.max(log.first, start - 1) });
    const fullest = log.pools[view.space].event[log.fullest(view.space, start, stop)];
    return report.go({ start, stop, at: Math.max(start, fullest) });
  }

  listen() {
    const { box } = this, stepOf = (pointer) => this.stepAt(pointer.clientX - box.getBoundingClientRect().left);
    let isDragging = false;
    box.onpointerdown = (pointer) => {
      if (pointer.button) return;
      isDragging = true;
      box.setPointerCapture(pointer.pointerId);
      this.point(stepOf(pointer));
    };
    box.onpointermove = (pointer) => this.point(stepOf(pointer), isDragging ? this.anchor : undefined);
    box.onpointerup = () => {
      if (isDragging) this.select();
      isDragging = false;
    };
    box.onpointercancel = box.onpointerleave = box.onblur = ({ type }) => {
      if (type === "pointercancel") isDragging = false;
      this.leave();
    };
    box.onkeydown = (press) => {
      const last = this.steps.length - 1, step = this.step ?? last + 1;
      const next = { ArrowLeft: step - 1, ArrowRight: step + 1, Home: 0, End: last }[press.key];
      if (press.altKey) return;
      if (next !== undefined) this.point(clamp(next, 0, last), press.shiftKey ? this.anchor : undefined);
      else if (press.key === "Enter" && this.stretch) this.select();
      else if (press.key === "Escape") report.go({ start: null, stop: null });
      else return;
      press.preventDefault();
    };
  }
}

function hitChart(log, view) {
  const chart = new Chart("hits", log, view, 1, (share) => `${100 * share}%`);
  const sums = chart.steps.map(({ start, stop }) => hitsOf(log, start, stop, view.scope));
  const place = (code) => Object.keys(COLORS).indexOf(log.causes[code].name);
  const codes = [...log.causes.keys()].filter((code) => sums.some((sum) => sum.misses[code])).sort((a, b) => place(a) - place(b));
  const bars = sums.flatMap((sum, i) => {
    if (!sum.requests) return [];
    // Beside a step without requests, a bar reaches only as far as its own do.
    const left = chart.x(sums[i - 1]?.requests ? chart.steps[i].from : log.xOf(sum.first));
    const right = chart.x(sums[i + 1]?.requests ? chart.steps[i].to : log.xOf(sum.last));
    const shares = [sum.reused, ...codes.map((code) => sum.misses[code])].map((tokens) => tokens / sum.tokens);
    return [[Math.min(left, right - 1), Math.max(right, left + 2), shares]];
  });
  chart.stack(["reused", ...codes.map((code) => log.causes[code].name)], bars);
  chart.describe = ({ start, stop }) => {
    const sum = hitsOf(log, start, stop, view.scope);
    if (!sum.requests) return ["no requests"];
    const line = (name, tokens) => [labelled(name), ` ${percent(tokens, sum.tokens)}`];
    const misses = codes.filter((code) => sum.misses[code]).map((code) => line(log.causes[code].name, sum.misses[code]));
    return [counted(sum.requests, "request"), line("reused", sum.reused), ...misses];
  };
  return chart;
}

// Each column of pixels shows its fullest moment, so that a short peak is not lost.
function occupancyChart(log, view) {
  const pool = log.pools[view.space], host = pool.hostSize[0];
  const names = ["held", "idle", ...(log.blockBytes ? ["blank"] : []), ...(host ? ["host"] : [])]; // an arena's size varies
  const chart = new Chart("occupancy", log, view, pool.size.reduce((a, b) => Math.max(a, b)) + host, (y) => log.amount(Math.round(y)));
  const valuesOf = (start, stop) => {
    const row = log.fullest(view.space, start < stop ? start : start - 1, stop);
    const isMissing = log.gapAt(start - 1) && start === stop;
    return isMissing || stop <= log.first ? null : names.map((name) => pool[name]?.[row] ?? pool.size[row] - pool.held[row] - pool.idle[row]);
  };
  const [from, to] = [log.xOf(view.from), log.xOf(view.to - 1) + 1], columns = Math.ceil(chart.x(to) - chart.x(from));
  const edges = range(0, columns + 1).map((i) => from + ((to - from) * i) / columns);
  chart.stack(names, range(0, columns).map((i) =>
    [chart.x(edges[i]), chart.x(edges[i + 1]), valuesOf(log.eventFrom(edges[i]), log.eventFrom(edges[i + 1])) ?? []]));
  chart.describe = ({ start, stop }) => {
    const values = valuesOf(start, stop);
    return values ? ["at its fullest:", ...names.map((name, i) => [labelled(name), ` ${log.amount(values[i])}`])] : ["not in the log"];
  };
  return chart;
}
