// The figures of the chosen period and scope. They are those of `kvstate summary`.

// Calls `onRequest(row)` for each request that counts, and `onMiss(row, its request's row)` after it.
function eachRequest(log, start, stop, scope, onRequest, onMiss) {
  const { request, miss } = log, [first, end] = rowsBetween(request, start, stop);
  for (let row = first, next = countBelow(miss.event, start); row < end; row++) {
    const isWanted = scope === null || request.scope[row] === scope;
    if (isWanted) onRequest(row);
    for (; miss.event[next] === request.event[row]; next++) if (isWanted) onMiss(next, row);
  }
}

const noHits = (log) => ({ requests: 0, tokens: 0, reused: 0, misses: log.causes.map(() => 0) });

function addRequest(sum, { request }, row) {
  sum.first ??= request.event[row];
  sum.last = request.event[row];
  sum.requests++;
  sum.tokens += request.tokens[row];
  sum.reused += request.reused[row];
}

function hitsOf(log, start, stop, scope) {
  const sum = noHits(log), { cause, tokens } = log.miss;
  eachRequest(log, start, stop, scope, (row) => addRequest(sum, log, row), (row) => { sum.misses[cause[row]] += tokens[row]; });
  return sum;
}

function evictionsOf({ loss }, { start, stop, scope }) {
  return range(...rowsBetween(loss, start, stop), (row) => scope === null || loss.scope[row] === scope);
}

function medianIdle({ loss: { idle, blocks } }, rows) {
  const counts = new Map();
  for (const row of rows) if (idle[row] >= 0) counts.set(idle[row], (counts.get(idle[row]) ?? 0) + blocks[row]);
  let left = total([...counts.values()]) / 2;
  const median = Float64Array.from(counts.keys()).sort().find((ms) => (left -= counts.get(ms)) <= 0);
  return median === undefined ? "–" : duration(median);
}

function showFigures(log, view) {
  const sum = hitsOf(log, view.start, view.stop, view.scope), { sequence } = log;
  const pool = log.pools[view.space], fullest = log.fullest(view.space, view.start, view.stop);
  const leaked = range(0, sequence.id.length, (row) => sequence.life[row] < 0
    && sequence.first[row] >= view.start && sequence.first[row] < view.stop
    && (view.scope === null || sequence.scope[row] === view.scope));
  const figures = {
    "hit rate": percent(sum.reused, sum.tokens),
    "requests": count(sum.requests),
    "prompt tokens": count(sum.tokens),
    "not reused": count(sum.tokens - sum.reused),
    "median idle when evicted": medianIdle(log, evictionsOf(log, view)),
    "most of the pool held": link(percent(pool.held[fullest], pool.size[fullest]), { at: Math.max(view.start, pool.event[fullest]) }, "moment"),
    "never released": link(count(leaked.length), { at: null, "holders.sort": "-age" }, "moment"),
  };
  fill("figures", Object.entries(figures).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
  const causes = log.causes.map((cause, code) => ({ ...cause, code, tokens: sum.misses[code] })).filter(({ tokens }) => tokens);
  fill("causes", grid("causes", view, [
    { title: "cause", cell: ({ name }) => link(labelled(name), { cause: name }) },
    numbers("tokens", ({ tokens }) => tokens),
    { title: "of all", cell: ({ tokens }) => percent(tokens, sum.tokens), isNumber: true },
    { title: "meaning", cell: ({ meaning }) => meaning, kind: "prose" },
  ], causes, { sort: "-tokens", size: log.causes.length, current: ({ code }) => code === view.cause, empty: "There was no request." }));
}

const nameColumn = (log, id) => ({ title: "request", value: (item) => log.names[id(item)] ?? "", cell: (item) => requestLink(log, id(item)) });
const scopeColumn = (log, id, title = "scope") =>
  log.scopes.length > 1 && { title, value: (item) => log.scopes[id(item)] ?? "", cell: (item) => scopeLink(log, id(item)) };

function timeText(log, view, event) {
  return log.hasTime ? clockOf(log.xOf(event), view.zone)[1] : "–";
}

function showMissed(log, view) {
  const { request, miss } = log, missed = new Map(), evictors = new Map();
  eachRequest(log, view.start, view.stop, view.scope, () => {}, (row, owner) => {
    const cause = log.causes[miss.cause[row]], tokens = miss.tokens[row];
    if (view.cause === null ? !cause.isNew : miss.cause[row] === view.cause) missed.set(owner, (missed.get(owner) ?? 0) + tokens);
    if (!cause.forRoom) return;
    const evictor = entry(evictors, miss.name[row], () => ({ name: miss.name[row], scope: miss.evictor[row], tokens: 0, victims: 0 }));
    evictor.tokens += tokens;
    evictor.victims += evictor.last !== owner;
    evictor.last = owner;
  });
  fill("missed-title", view.cause === null ? "Requests that missed what had been seen" : `Requests with misses of cause ${log.causes[view.cause].name}`);
  fill("missed", grid("missed", view, [
    nameColumn(log, (row) => request.name[row]),
    numbers("missed", (row) => missed.get(row)),
    numbers("of tokens", (row) => request.tokens[row]),
    { title: "at", value: (row) => row, cell: (row) => timeText(log, view, request.event[row]) },
    scopeColumn(log, (row) => request.scope[row]),
  ], [...missed.keys()], { sort: "-missed" }));
  fill("evictors", grid("evictors", view, [
    nameColumn(log, ({ name }) => name),
    numbers("tokens missed", ({ tokens }) => tokens),
    numbers("by requests", ({ victims }) => victims),
    scopeColumn(log, ({ scope }) => scope),
  ], [...evictors.values()], { sort: "-tokens missed", empty: "No evicted block was missed." }));
}

async function showScopes(log, view) {
  byId("scopes-section").hidden = byId("pairs-section").hidden = log.scopes.length < 2;
  if (log.scopes.length < 2) return;
  const { request, miss, loss } = log, uses = new Map(), pairs = new Map();
  const use = (scope) => entry(uses, scope, () => ({ scope, ...noHits(log), cached: 0 }));
  const pair = (evictor, scope) => entry(pairs, evictor * log.scopes.length + scope, () => ({ evictor, scope, blocks: 0, tokens: 0 }));
  eachRequest(log, view.start, view.stop, null, (row) => addRequest(use(request.scope[row]), log, row), (row, owner) => {
    use(request.scope[owner]).misses[miss.cause[row]] += miss.tokens[row];
    if (log.causes[miss.cause[row]].forRoom) pair(miss.evictor[row], request.scope[owner]).tokens += miss.tokens[row];
  });
  for (const row of evictionsOf(log, { ...view, scope: null })) pair(loss.evictor[row], loss.scope[row]).blocks += loss.blocks[row];
  for (const [id, { blocks }] of await branchesAt(log, view.stop - 1)) {
    if (blocks) use(log.branch.scope[id]).cached += log.weigh(blocks, log.branch.group[id]);
  }
  const cached = total([...uses.values()].map((item) => item.cached));
  const largest = ({ misses, tokens }) => {
    const code = misses.indexOf(Math.max(...misses));
    return tokens ? `${log.causes[code].name} ${percent(misses[code], tokens)}` : "–";
  };
  fill("scopes", grid("scopes", view, [
    scopeColumn(log, ({ scope }) => scope),
    { ...numbers("cached", (item) => item.cached), cell: (item) => `${log.amount(item.cached)} (${percent(item.cached, cached)})` },
    numbers("requests", ({ requests }) => requests),
    { ...numbers("hit rate", ({ reused, tokens }) => reused / (tokens || 1)), cell: ({ reused, tokens }) => percent(reused, tokens) },
    { title: "largest cause", cell: largest },
  ], [...uses.values()], { sort: "-cached", current: ({ scope }) => scope === view.scope }));
  const involved = [...pairs.values()].filter(({ evictor, scope }) => [null, evictor, scope].includes(view.scope));
  fill("pairs", grid("pairs", view, [
    scopeColumn(log, ({ evictor }) => evictor, "room for"), scopeColumn(log, ({ scope }) => scope, "taken from"),
    numbers("blocks", ({ blocks }) => blocks), numbers("tokens missed", ({ tokens }) => tokens),
  ], involved.sort((a, b) => b.blocks - a.blocks), { sort: "-tokens missed", empty: "Nothing was evicted." }));
}

const MOST_BREAKS = 10;

async function showBreaks(log, view) {
  const { at, matching, place, name, event } = log.request, places = new Map();
  eachRequest(log, view.start, view.stop, view.scope, (row) => {
    if (!matching[row]) return;
    const found = entry(places, place[row], () => ({ first: Infinity, last: 0, requests: 0, tokens: 0, example: row }));
    [found.first, found.last] = [Math.min(found.first, at[row]), Math.max(found.last, at[row])];
    found.requests++;
    found.tokens += matching[row];
    if (matching[row] > matching[found.example]) found.example = row;
  }, () => {});
  const costliest = [...places.values()].sort((a, b) => b.tokens - a.tokens).slice(0, MOST_BREAKS);
  for (const found of log.hasText ? costliest : []) {
    const number = event[found.example];
    [, , found.text] = (await log.admissionsOf(log.chapterOf(number), (one) => one.event === number))[0].divergence;
  }
  byId("breaks-section").hidden = !matching.some(Boolean);
  fill("breaks", grid("breaks", view, [
    { title: "at token", value: ({ first }) => first, cell: ({ first, last }) => span(first, last + 1) },
    numbers("would have matched", ({ tokens }) => tokens),
    numbers("requests", ({ requests }) => requests),
    { title: "such as", cell: ({ example }) => requestLink(log, name[example]) },
    log.hasText && { title: "its text, and the earlier one", cell: ({ text }) => bothTexts(text), kind: "prose" },
  ], costliest, { sort: "-would have matched" }));
}

const bothTexts = (text) => [text.own, text.other].map((own) => element("div", {}, quoted({ ...text, own })));
