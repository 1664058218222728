// The figures and charts of the whole log.

const COLORS = {
  reused: "#2f9e63", evicted: "#d9482b", window: "#f08c2e", dropped: "#8c3b22",
  taken_over: "#e878a6", other_scope: "#8957d6", not_committed: "#e3b505", not_stored: "#2aa7b8",
  retracted: "#a39400", max_reuse: "#5f8a8b", partial_media: "#27408b",
  partial_block: "#3f6fd1", unknown: "#333a45", last_token: "#7d8796", differs: "#bcc4d0",
  state_evicted: "#a8327d", no_state: "#c9a27e", blank: "#eef0f4",
  never_seen: "#dde2e9", held: "#1f4fa8", idle: "#8fb4ee", device: "#4a7fdb", host: "#e3a008",
};
const CHART = { width: 620, height: 190, left: 62, right: 8, top: 8, bottom: 20 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Stacked steps: `values[i]` holds from `xs[i]` to `xs[i + 1]`. A click picks an x.
function drawChart(id, { xs, layers, top, xLabel, yLabel, onPick }) {
  const { width, height, left, right, bottom } = CHART;
  const reach = xs.at(-1) || 1;
  const x = (value) => left + (value / reach) * (width - left - right);
  const y = (value) => height - bottom - (value / top) * (height - bottom - CHART.top);
  const chart = shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  let below = xs.slice(1).map(() => 0);
  for (const { name, values } of layers) {
    const above = below.map((base, i) => base + values[i]);
    const edge = (ys) => ys.flatMap((value, i) => [i, i + 1].map((at) => `${x(xs[at])},${y(value)}`));
    const points = [...edge(above), ...edge(below).reverse()].join(" ");
    chart.append(shape("polygon", { points, fill: COLORS[name] }, shape("title", {}, name)));
    below = above;
  }
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    const level = y(share * top);
    const anchor = { 0: "start", 1: "end" }[share] ?? "middle";
    chart.append(
      shape("path", { d: `M${left} ${level}H${width - right}`, stroke: "#0002" }),
      shape("text", { x: left - 5, y: level + 4, "text-anchor": "end" }, yLabel(share * top)),
      shape("text", { x: x(share * reach), y: height - 4, "text-anchor": anchor }, xLabel(share * reach)),
    );
  }
  chart.onclick = (click) => {
    const box = chart.getBoundingClientRect();
    onPick(((((click.clientX - box.left) / box.width) * width - left) / (width - left - right)) * reach);
  };
  byId(id).replaceChildren(chart);
  byId(`${id}-legend`).replaceChildren(...layers.map(({ name }) => labelled(name, COLORS[name])));
}

// Charts go by time, or by event if the clock stood still.
function axisOf(data, goTo) {
  if (!(data.seconds > 0)) {
    return { xLabel: (x) => `event ${count(Math.round(x))}`, onPick: (x) => goTo(Math.round(x)) };
  }
  const eventAt = (seconds) => data.event.number[Math.max(0, countUpTo(data.event.ms, seconds * 1000) - 1)];
  return { xLabel: duration, onPick: (x) => goTo(eventAt(x) ?? data.now) };
}

function drawHits(data, goTo) {
  const { periods, misses } = data.summary;
  const shares = (part) => periods.map((period) => part(period) / period.prompt_tokens);
  const layers = [
    { name: "reused", values: shares((period) => period.reused_tokens) },
    ...Object.keys(COLORS).filter((name) => misses[name])
      .map((name) => ({ name, values: shares((period) => period.misses[name]) })),
  ];
  const xs = data.seconds > 0
    ? [...periods.map((period) => period.time), data.seconds]
    : [...periods.map((period) => period.first_event), data.now];
  drawChart("hits", { xs, layers, top: 1, yLabel: (y) => `${100 * y}%`, ...axisOf(data, goTo) });
}

function drawOccupancy(data, group, goTo) {
  const points = data.occupancy[group];
  const { memory, occupancy } = data.summary;
  const hostSize = memory ? memory.host_bytes : occupancy[group].host_blocks;
  const size = Math.max(...points.map((point) => point[4]));
  const columns = { held: (p) => p[1], idle: (p) => p[2], blank: (p) => p[4] - p[1] - p[2], host: (p) => p[3] };
  const layers = ["held", "idle", ...(memory ? ["blank"] : []), ...(hostSize ? ["host"] : [])]
    .map((name) => ({ name, values: points.map(columns[name]) }));
  const xs = [...points.map((point) => point[0]), data.seconds > 0 ? data.seconds : data.now];
  const yLabel = (y) => (memory ? bytes : count)(Math.round(y));
  drawChart("occupancy", { xs, layers, top: size + hostSize, yLabel, ...axisOf(data, goTo) });
}

function showFigures(data) {
  const { summary, layout } = data;
  document.title = visible(`${data.log}: kvstate report`);
  byId("title").textContent = visible(data.log);
  byId("subtitle").textContent =
    `Events ${count(summary.first_event)} to ${count(data.now)}, over ${duration(data.seconds)}; ` +
    `${summary.memory ? `${bytes(summary.memory.num_bytes)} in` : summary.occupancy.map((space) => count(space.num_blocks)).join(" + ")} ` +
    `blocks of ${layout.tokens_per_block} tokens. Click a chart to see the tree at that moment.`;
  byId("warnings").replaceChildren(...data.warnings.map((warning) => element("li", {}, warning)));
  const figures = {
    "hit rate": percent(summary.hit_rate),
    "requests": count(summary.requests),
    "prompt tokens": count(summary.prompt_tokens),
    "not reused": count(summary.prompt_tokens - summary.reused_tokens),
    "median idle when evicted": summary.eviction_ages ? duration(summary.eviction_ages.median) : "–",
    "never released": count(data.holders.filter((holder) => holder[3] === null).length),
  };
  byId("figures").replaceChildren(...Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value))));
  const [stored, removed] = [summary.stored, summary.removed].map((flow) => total(Object.values(flow)));
  const before = summary.cached_before ? `${count(summary.cached_before)} cached at the start, ` : "";
  byId("flows").textContent =
    `${before}${count(stored)} blocks stored, ${count(removed)} removed, ${count(summary.cached_after)} cached at the end.`;
}

function showCauses(data, onChoose) {
  const { misses, prompt_tokens: all } = data.summary;
  const rows = data.causes
    .map(([name, meaning], code) => ({ name, meaning, code }))
    .filter(({ name }) => misses[name])
    .sort((one, other) => misses[other.name] - misses[one.name])
    .map(({ name, meaning, code }) => [
      link(labelled(name, COLORS[name]), () => onChoose(code)),
      count(misses[name]), percent(misses[name] / all), meaning,
    ]);
  byId("causes").replaceChildren(...table(["cause", "tokens", "of all", "meaning"], rows).children);
}
