// The holders and the tree just after one event, from the changes in its chapter.

const DEVICE = 0, HOST = 1, NEARBY_EVENTS = 7;

// By branch: its blocks, where the cover of each tier changes, and what the event itself did to it.
async function branchesAt(log, event) {
  const { change } = await log.part(`states${log.chapterOf(event)}`), branches = new Map();
  const end = countBelow(change.event, event + 1), blocks = new Float64Array(log.branch.start.length);
  const sizeOf = (row) => change.delta[row] * (Math.ceil(change.stop[row] / log.blockSize) - change.start[row] / log.blockSize);
  for (let row = 0; row < end; row++) blocks[change.branch[row]] += sizeOf(row);
  for (let row = 0; row < end; row++) {
    const id = change.branch[row];
    if (!blocks[id] && change.event[row] < event) continue;
    const branch = entry(branches, id, () => ({ id, blocks: blocks[id], host: 0, changes: [], held: [], touched: [] }));
    const step = [change.start[row], change.stop[row], change.tier[row], change.delta[row]];
    branch.changes.push(step);
    if (change.tier[row] === HOST) branch.host += sizeOf(row);
    if (change.event[row] === event) branch.touched.push(step);
  }
  return branches;
}

// The stretches of tokens that some of these [start, stop, tier, delta] cover.
function covered(changes) {
  const edges = changes.flatMap(([start, stop, , delta = 1]) => [[start, delta], [stop, -delta]]).sort((a, b) => a[0] - b[0]);
  const spans = [];
  let cover = 0, from = 0;
  for (const [token, delta] of edges) {
    if (cover > 0 && token > from) {
      if (spans.at(-1)?.[1] === from) spans.at(-1)[1] = token;
      else spans.push([from, token]);
    }
    cover += delta;
    from = token;
  }
  return spans;
}

// Partly filled blocks can lie beside a whole one, so each counts by its end.
function countBlocks(log, spans) {
  const whole = covered(spans.map(([start, stop]) => [start, stop - (stop % log.blockSize)]));
  const partial = new Set(spans.map(([, stop]) => stop).filter((stop) => stop % log.blockSize));
  return total(whole.map(([start, stop]) => (stop - start) / log.blockSize)) + partial.size;
}

async function holdersAt(log, event, branches) {
  const { hold } = await log.part(`states${log.chapterOf(event)}`), { sequence, branch } = log;
  const holders = new Map(), latest = new Map(), last = rowAt(hold, event);
  for (let row = 0; row < sequence.id.length && sequence.first[row] <= event; row++) {
    if (sequence.life[row] >= 0 && sequence.first[row] + sequence.life[row] <= event) continue;
    const holder = Object.fromEntries(Object.keys(sequence).map((key) => [key, sequence[key][row]]));
    holders.set(holder.id, { ...holder, blocks: 0, size: 0, unshared: 0 });
  }
  for (let row = 0; row <= last; row++) {
    if (holders.has(hold.sequence[row])) latest.set(hold.sequence[row] * log.numGroups + hold.group[row], row);
  }
  for (const row of latest.values()) {
    const holder = holders.get(hold.sequence[row]);
    holder.blocks += hold.blocks[row];
    holder.size += log.weigh(hold.blocks[row], hold.group[row]);
    holder.unshared += log.weigh(hold.unshared[row], hold.group[row]);
    for (let id = hold.branch[row], stop = hold.stop[row]; id >= 0 && stop > hold.start[row]; id = branch.parent[id]) {
      const start = Math.max(hold.start[row], branch.start[id] - (branch.start[id] % log.blockSize));
      if (start < stop) branches.get(id)?.held.push([start, stop, DEVICE, 1, holder.name]);
      stop = Math.min(stop, start);
    }
  }
  return { holders: [...holders.values()], held: hold.held[last] ?? 0 };
}

async function showMoment(log, view) {
  const gap = log.gapAt(view.at), isWanted = (scope) => view.scope === null || scope === view.scope;
  const branches = gap ? new Map() : await branchesAt(log, view.at);
  const { holders, held } = gap ? { holders: [] } : await holdersAt(log, view.at, branches);
  const lack = gap && `The log lacks events ${gap[0]} to ${gap[1]}; the cache is known again from ${gap[1]} on.`;
  const own = holders.filter(({ scope }) => isWanted(scope)), unit = log.blockBytes ? "" : " blocks";
  fill("holders-figures", lack || `${log.amount(held)} of ${log.amount(total(log.sizesAt(view.at)))}${unit} held by ` +
    `${counted(holders.length, "sequence")}, of which the log never releases ${count(holders.filter(({ life }) => life < 0).length)}.` +
    (view.scope === null ? "" : ` The chosen scope has ${count(own.length)}.`));
  showHolders(log, view, own);
  const largest = own.reduce((most, holder) => (holder.size > most.size ? holder : most), { size: 0 });
  fill("largest", largest.size ? [
    "At the dashed line, ", requestLink(log, largest.name), ` holds the most: ${log.amount(largest.size)} of ${log.amount(held)}${unit} held. `,
    link("All holders", { "holders.sort": null }, "moment"),
  ] : []);
  await showTree(log, view, [...branches.values()].filter(({ id }) => isWanted(log.branch.scope[id])), lack);
  const isNear = ({ event }, row) => Math.abs(event[row] - view.at) <= NEARBY_EVENTS, nearby = [];
  for (const chapter of range(log.chapterOf(view.at - NEARBY_EVENTS), log.chapterOf(view.at + NEARBY_EVENTS) + 1)) {
    nearby.push(...await log.eventsOf(chapter, isNear));
  }
  fill("nearby", eventGrid("nearby", log, view, nearby, 2 * NEARBY_EVENTS + 1));
}

function showHolders(log, view, holders) {
  const age = ({ first }) => log.msOf(view.at) - log.msOf(first);
  // Of one that began in a missing part of the log, only that part's end is known.
  const moment = (title, of) => ({
    title, value: of, cell: (holder) => [holder.inherited && of(holder) === holder.first ? "by " : "", eventLink(of(holder))],
  });
  const end = ({ first, life }) => (life < 0 ? Infinity : first + life);
  fill("holders", grid("holders", view, [
    nameColumn(log, ({ name }) => name),
    numbers("blocks", ({ blocks }) => blocks),
    log.blockBytes && amounts(log, "bytes", ({ size }) => size),
    amounts(log, "unshared", ({ unshared }) => unshared),
    { ...numbers("age", age), cell: (holder) => (holder.inherited ? "–" : duration(age(holder))) },
    { title: "released", value: end, cell: (holder) => (holder.life < 0 ? "never" : eventLink(end(holder))) },
    { title: "kind", value: ({ kind }) => log.reasons[kind], cell: ({ kind }) => log.reasons[kind] },
    scopeColumn(log, ({ scope }) => scope),
    moment("since", ({ first }) => first),
    moment("last event", ({ first, active }) => first + active),
    { ...numbers("sequence", ({ id }) => id), cell: ({ id }) => String(id) },
  ], holders, { sort: log.blockBytes ? "-bytes" : "-blocks", empty: "" }));
}

async function showTree(log, view, branches, lack) {
  const texts = log.hasText && (await log.part("texts")).texts;
  let longest = 1;
  for (const branch of branches) {
    branch.numHeld = branch.held.length && countBlocks(log, branch.held);
    for (const [, stop] of branch.changes) longest = Math.max(longest, stop);
  }
  const [blocks, held, host] = ["blocks", "numHeld", "host"].map((key) => total(branches.map((branch) => branch[key])));
  fill("tree-figures", lack || `${counted(blocks, "cached block")} in ${counted(branches.filter((b) => b.blocks).length, "branch", "branches")}: ` +
    `${count(held)} held, ${count(blocks - held - host)} idle${host ? `, ${count(host)} on the host` : ""}.`);
  const picture = ({ id, changes, held, touched }) => {
    const bar = ([start, stop], className, color) => {
      const node = element("i", { className, title: `${className}: tokens ${span(start, stop)}` });
      Object.assign(node.style, { left: `${(100 * start) / longest}%`, width: `${(100 * (stop - start)) / longest}%`, background: color });
      return node;
    };
    const inTier = (tier) => covered(changes.filter((change) => change[2] === tier));
    return element("div", { className: "bars" },
      log.branch.start[id] ? bar([0, log.branch.start[id]], "shared") : [],
      inTier(HOST).map((part) => bar(part, "host", COLORS.host)),
      inTier(DEVICE).map((part) => bar(part, "idle", COLORS.idle)),
      covered(held).map((part) => bar(part, "held", COLORS.held)),
      touched.map((part) => (part[3] > 0 ? bar(part, "stored", COLORS.reused) : bar(part, "removed", COLORS.evicted))));
  };
  const tokens = ({ changes }) => {
    const spans = covered(changes);
    return spans.length ? span(spans[0][0], spans.at(-1)[1]) : "–";
  };
  const holders = ({ held }) => {
    const names = new Set(held.map((part) => part[4]));
    return names.size ? [requestLink(log, held[0][4]), names.size > 1 ? ` +${count(names.size - 1)}` : ""] : "–";
  };
  fill("tree", grid("tree", view, [
    { title: "first stored by", value: ({ id }) => id, cell: ({ id }) => requestLink(log, log.branch.name[id]) },
    numbers("blocks", (branch) => branch.blocks),
    numbers("held", ({ numHeld }) => numHeld),
    { title: `tokens 0 to ${count(longest)}`, cell: (branch) => [picture(branch), texts ? quoted(texts[branch.id]) : ""], kind: "picture" },
    { title: "tokens", cell: tokens },
    { title: "held by", cell: holders },
    scopeColumn(log, ({ id }) => log.branch.scope[id]),
    log.numGroups > 1 && {
      title: "group", value: ({ id }) => log.branch.group[id],
      cell: ({ id }) => log.branch.group[id] + (log.branch.group[id] === log.recurrent ? ", states" : ""),
    },
  ], branches.sort((a, b) => a.id - b.id), { sort: "first stored by", size: 25, current: ({ touched }) => touched.length > 0, empty: "" }));
}

function eventGrid(id, log, view, events, size = 20) {
  const place = ({ group, tier }) => (log.numGroups > 1 ? `, group ${group}` : "") + (tier ? ", host" : "");
  return grid(id, view, [
    { title: "event", cell: ({ event }) => eventLink(event) },
    log.hasTime && { title: "time", cell: ({ event }) => clockOf(log.xOf(event), view.zone).slice(1).join("") },
    { title: "kind", cell: ({ kind }) => log.kinds[kind] },
    { title: "request", cell: ({ name }) => requestLink(log, name) },
    { title: "reason", cell: ({ reason }) => log.reasons[reason] },
    { title: "blocks", cell: (event) => (event.blocks ? count(event.blocks) + place(event) : "") },
  ], events, { size, current: ({ event }) => id === "nearby" && event === view.at, empty: "" });
}
