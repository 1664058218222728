// Finding a request by its id or a part of it, and a block by its number.

const MOST_ADMISSIONS = 20;

async function showFound(log, view) {
  const query = log.names.includes(view.query) ? view.query : view.query.trim();
  byId("found").hidden = !query;
  if (!query) return;
  const id = log.names.indexOf(query), [, word, digits] = query.match(/^(block\s*)?(-?\d[\d,]*)$/i) ?? [];
  const parts = id >= 0 ? await ofRequest(log, view, id) : word ? [] : ofLikeNames(log, view, query, !digits);
  // A request without an id is named by a number, so one can be both.
  if (digits) parts[id >= 0 ? "push" : "unshift"](...await ofBlock(log, view, +digits.replaceAll(",", "")));
  fill("results", parts);
}

function ofLikeNames(log, view, query, mustAnswer) {
  const wanted = query.toLowerCase(), ids = range(1, log.names.length, (id) => log.names[id].toLowerCase().includes(wanted));
  if (!ids.length && !mustAnswer) return [];
  const heading = element("h3", {}, "No request is named ", element("bdi", {}, query), `; ${count(ids.length)} contain it.`);
  return [heading, grid("like", view, [nameColumn(log, (id) => id)], ids, { empty: "" })];
}

async function ofRequest(log, view, id) {
  const { name, first, active } = log.sequence, chapters = new Set(), events = [], admissions = [];
  for (let row = name.indexOf(id); row >= 0; row = name.indexOf(id, row + 1)) {
    for (const chapter of range(log.chapterOf(first[row]), log.chapterOf(first[row] + active[row]) + 1)) chapters.add(chapter);
  }
  for (const chapter of [...chapters].sort((a, b) => a - b)) {
    events.push(await log.eventsOf(chapter, (table, row) => table.name[row] === id));
    admissions.push(await log.admissionsOf(chapter, (admission) => admission.name === id));
  }
  const [own, all] = [events.flat(), admissions.flat()];
  return [
    element("h3", {}, "Request ", element("bdi", {}, log.names[id]), `: ${counted(own.length, "event")}`),
    all.length > MOST_ADMISSIONS ? note(`It was admitted ${count(all.length)} times. These are the last ${MOST_ADMISSIONS}.`) : "",
    ...all.slice(-MOST_ADMISSIONS).flatMap((admission) => ofAdmission(log, view, admission)),
    eventGrid("request", log, view, own, 10),
  ];
}

function ofAdmission(log, view, { event, scope, tokens, reused, counted: isCounted, misses, divergence, storeNotes }) {
  // See `_REQUEST` and `_SCOPE` in chapters.py.
  const sentence = (text, name, other) => text.split(/([\0\x01])/)
    .map((part) => (part === "\0" ? requestLink(log, name) : part === "\x01" ? named(log.scopes[other]) : part));
  const whole = (line) => `${line[0].toUpperCase()}${line.slice(1)}.`;
  const [left, name, text] = divergence ?? [];
  return [
    element("p", {}, "Admitted at event ", eventLink(event), log.hasTime ? `, ${timeText(log, view, event)}, ` : ", ", named(log.scopes[scope]),
      `: ${count(reused)} of ${count(tokens)} tokens reused.`, isCounted ? "" : " It is left out of the hit rate."),
    grid(`misses${event}`, view, [
      { title: "tokens", cell: ([start, end]) => span(start, end) },
      { title: "cause", cell: ([, , code]) => labelled(log.causes[code].name) },
      { title: "why", cell: (miss) => sentence(...miss.slice(3)), kind: "prose" },
      { title: "event", cell: (miss) => (miss[6] === null ? "" : eventLink(miss[6])) },
    ], misses),
    ...storeNotes.map((line) => element("p", {}, whole(line))),
    left ? element("p", {}, sentence(whole(left), name)) : "",
    text ? element("div", {}, bothTexts(text)) : "",
  ];
}

// Each space of ids has a block of this number, and they have nothing to do with each other.
async function ofBlock(log, view, block) {
  const exists = ({ ids }) => block >= 0 && block < ids, events = [];
  for (const chapter of log.spaces.some(exists) ? log.chapters.keys() : []) {
    const { event, first, count: length } = (await log.part(`blocks${chapter}`)).range, numbers = new Set();
    for (let row = 0; row < event.length; row++) {
      if (first[row] <= block && block < first[row] + length[row]) numbers.add(event[row]);
    }
    if (numbers.size) events.push(await log.eventsOf(chapter, (table, row) => numbers.has(table.event[row])));
  }
  return log.spaces.flatMap((space, number) => {
    const name = `Block ${block}${log.spaces.length > 1 ? ` of group ${space.groups}` : ""}`;
    if (!exists(space)) return [element("h3", {}, `${name} is out of range: the ids are 0 to ${space.ids - 1}.`)];
    const own = events.flat().filter(({ group }) => space.groups.includes(group));
    return [element("h3", {}, `${name}: ${counted(own.length, "event")}`), eventGrid(`block${number}`, log, view, own)];
  });
}
