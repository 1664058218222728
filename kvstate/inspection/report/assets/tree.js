// The tree at any event. A row is a line of tokens, from where it branches off the row above it.
// The data lists tokens that enter and leave; moving the slider applies or undoes those in between.

const ROW_HEIGHT = 16, LABEL_WIDTH = 130, AXIS_HEIGHT = 18;

class TreeState {
  constructor(data) {
    this.change = data.change;
    this.numGroups = data.layout.groups.length;
    this.numApplied = 0;
    this.edges = new Map(); // by row: 2 * token + tier -> the change in blocks that cover it
    this.findLines(data.strand);
  }

  // A strand that is the first to go on from the end of its parent continues its parent's line.
  // Lines are then numbered depth first, which is the order of the rows.
  findLines(strand) {
    const size = strand.parent.length + 1;
    const head = new Int32Array(size), below = new Int32Array(size), isContinued = new Uint8Array(size);
    for (let id = 1; id < size; id++) {
      const parent = strand.parent[id - 1];
      const continues = parent && !isContinued[parent] && strand.start[id - 1] === strand.end[parent - 1];
      head[id] = continues ? head[parent] : id;
      if (continues) isContinued[parent] = 1;
    }
    const above = (id) => head[strand.parent[id - 1]];
    for (let id = size - 1; id > 0; id--) if (head[id] === id) below[above(id)] += below[id] + 1;
    const place = new Int32Array(size), taken = new Int32Array(size);
    for (let id = 1; id < size; id++) {
      if (head[id] !== id) continue;
      const parent = above(id);
      place[id] = place[parent] + 1 + taken[parent];
      taken[parent] += below[id] + 1;
    }
    this.lines = new Array(below[0] + 1).fill(null);
    for (let id = 1; id < size; id++) {
      if (head[id] !== id) continue;
      this.lines[place[id]] = { parent: place[above(id)], start: strand.start[id - 1], event: strand.event[id - 1] };
    }
    this.lineOf = head.map((id) => place[id]);
  }

  keyOf(i) {
    const { scope, group, strand } = this.change;
    return (scope[i] * this.numGroups + group[i]) * this.lines.length + this.lineOf[strand[i]];
  }

  moveTo(event) {
    const target = countUpTo(this.change.event, event);
    while (this.numApplied < target) this.apply(this.numApplied++, 1);
    while (this.numApplied > target) this.apply(--this.numApplied, -1);
    this.event = event;
  }

  apply(i, sign) {
    const { start, end, tier, delta } = this.change;
    const key = this.keyOf(i);
    const edges = this.edges.get(key) ?? new Map();
    addTo(edges, 2 * start[i] + tier[i], sign * delta[i]);
    addTo(edges, 2 * end[i] + tier[i], -sign * delta[i]);
    if (edges.size) this.edges.set(key, edges);
    else this.edges.delete(key);
  }

  rows() {
    const touched = new Map(); // by row: the changes that the event itself made
    for (let i = this.numApplied - 1; i >= 0 && this.change.event[i] === this.event; i--) {
      const key = this.keyOf(i);
      if (!touched.has(key)) touched.set(key, []);
      touched.get(key).push([this.change.start[i], this.change.end[i], this.change.delta[i]]);
    }
    const keys = Float64Array.from(new Set([...this.edges.keys(), ...touched.keys()])).sort();
    const indexOf = new Map();
    return Array.from(keys, (key, index) => {
      const number = key % this.lines.length, tree = (key - number) / this.lines.length;
      let line = this.lines[number];
      const event = line.event;
      while (line.parent && !indexOf.has(key - number + line.parent)) line = this.lines[line.parent];
      indexOf.set(key, index);
      return {
        event, start: line.start, above: indexOf.get(key - number + line.parent),
        scope: Math.floor(tree / this.numGroups), group: tree % this.numGroups,
        spans: spansOf(this.edges.get(key) ?? new Map()), touched: touched.get(key) ?? [],
      };
    });
  }
}

function addTo(map, key, amount) {
  const sum = (map.get(key) ?? 0) + amount;
  if (sum) map.set(key, sum);
  else map.delete(key);
}

// [start, end, tier] for each stretch that is cached. The device wins where both tiers have it.
function spansOf(edges) {
  const spans = [], cover = [0, 0];
  let from = 0;
  for (const edge of [...edges.keys()].sort((a, b) => a - b)) {
    const token = Math.floor(edge / 2), tier = cover[0] ? 0 : 1, last = spans.at(-1);
    if (token > from && cover[tier]) {
      if (last && last[1] === from && last[2] === tier) last[1] = token;
      else spans.push([from, token, tier]);
    }
    cover[edge % 2] += edges.get(edge);
    from = token;
  }
  return spans;
}

class TreeView {
  constructor(labelOf) {
    this.labelOf = labelOf;
    this.box = byId("tree");
    [this.canvas, this.spacer] = this.box.children;
    this.rows = [];
    this.box.onscroll = byId("fit").onchange = window.onresize = () => this.draw();
    this.canvas.onmousemove = (move) => this.describe(move.offsetY);
    byId("tree-legend").replaceChildren(
      labelled("on the device", COLORS.device), labelled("on the host", COLORS.host),
      labelled("stored by this event", COLORS.reused), labelled("removed by this event", COLORS.evicted),
    );
    this.describe(0);
  }

  show(rows) {
    this.rows = rows;
    this.draw();
  }

  describe(y) {
    const row = y > AXIS_HEIGHT && this.rows[Math.floor((y - AXIS_HEIGHT + this.box.scrollTop) / this.rowHeight)];
    byId("tree-row").textContent = row
      ? `${this.labelOf(row)}: cached tokens ${row.spans.slice(0, 6).map(([a, b]) => span(a, b)).join(", ") || "none"}`
      : "A row is a branch, named for the request that first had it. Across: the token's position.";
  }

  draw() {
    const { box, canvas, rows } = this;
    const height = box.clientHeight, room = height - AXIS_HEIGHT;
    const step = this.rowHeight = byId("fit").checked ? Math.min(ROW_HEIGHT, room / rows.length) : ROW_HEIGHT;
    this.spacer.style.height = `${Math.max(0, Math.floor(rows.length * step - room))}px`;
    const width = box.clientWidth, left = step >= 11 ? LABEL_WIDTH : 8;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    let longest = 1;
    for (const row of rows) for (const [, end] of [...row.spans, ...row.touched]) longest = Math.max(longest, end);
    const scroll = box.scrollTop;
    const x = (token) => left + (token / longest) * (width - left - 8);
    const y = (index) => AXIS_HEIGHT + index * step - scroll;
    const bar = (index, start, end, color, least) => {
      pen.fillStyle = color;
      pen.fillRect(x(start), y(index), Math.max(least, x(end) - x(start)), Math.max(least, 0.75 * step));
    };
    const shown = [...rows.entries()].filter(([index, row]) => y(index + 1) > 0 && y(row.above ?? index) < height);
    pen.fillStyle = "#b6becb";
    for (const [index, row] of shown) {
      const first = (row.spans[0] ?? row.touched[0])[0], top = y(row.above ?? index);
      pen.fillRect(x(row.start), top, 1, y(index) - top + 0.375 * step);
      pen.fillRect(x(row.start), y(index) + 0.375 * step, x(first) - x(row.start), Math.min(1, step));
    }
    for (const [index, row] of shown.filter(([index]) => y(index) < height)) {
      for (const [start, end, tier] of row.spans) bar(index, start, end, tier ? COLORS.host : COLORS.device, 1);
      pen.fillStyle = "#1c2330";
      if (left === LABEL_WIDTH) pen.fillText(this.labelOf(row).slice(0, 24), 4, y(index) + 10, left - 8);
    }
    for (const [index, row] of shown) {
      for (const [start, end, delta] of row.touched.toReversed()) {
        bar(index, start, end, delta > 0 ? COLORS.reused : COLORS.evicted, 3);
      }
    }
    pen.clearRect(0, 0, width, AXIS_HEIGHT);
    pen.fillStyle = "#5b6576";
    for (const share of [0, 0.25, 0.5, 0.75, 1]) {
      pen.textAlign = { 0: "left", 1: "right" }[share] ?? "center";
      pen.fillText(count(Math.round(share * longest)), x(share * longest), 12);
    }
  }
}
