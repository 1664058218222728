// The slider, the lists of events and the search. No list is ever put on the page whole.

const PAGE_ROWS = 100, NEARBY_ROWS = 7, MOST_NAMES = 12;

class Report {
  constructor(data) {
    this.data = data;
    // A size cap may have removed all but the last few of a billion events.
    this.first = data.gaps[0]?.[0] === 0 ? data.gaps[0][1] : 0;
    this.state = new TreeState(data);
    this.view = new TreeView((row) => this.labelOf(row));
    const goTo = (event) => this.goTo(event);
    showFigures(data);
    showCauses(data, (code) => this.listWorst([code], data.causes[code][0]));
    drawHits(data, goTo);
    const group = byId("group");
    group.append(...data.layout.groups.map(({ window }, i) =>
      element("option", { value: i }, `group ${i}${window ? `, window ${window}` : ""}`)));
    group.hidden = data.occupancy.length < 2; // groups that share their ids have one chart
    (group.onchange = () => drawOccupancy(data, +group.value, goTo))();
    for (const input of [byId("slider"), byId("event")]) {
      input.min = this.first;
      input.max = data.now;
      input.oninput = () => input.value !== "" && goTo(Math.round(+input.value));
    }
    byId("search").onsubmit = (submit) => {
      submit.preventDefault();
      this.search(byId("search-by").value, byId("query").value);
    };
    this.search("request", "");
    goTo(data.now);
  }

  rowOf(event) {
    const row = countUpTo(this.data.event.number, event) - 1;
    return this.data.event.number[row] === event ? row : -1;
  }

  labelOf(row) {
    const { names, event, scopes, layout } = this.data;
    const parts = [names[event.request[this.rowOf(row.event)]] ?? "(before the log)"];
    if (scopes.length > 1) parts.push(scopes[row.scope]);
    if (layout.groups.length > 1) parts.push(`group ${row.group}`);
    return visible(parts.join(", "));
  }

  goTo(wanted) {
    const { data } = this;
    const event = byId("slider").value = byId("event").value = Math.max(0, Math.min(data.now, wanted));
    const gap = data.gaps.find(([first, last]) => first <= event && event < last);
    this.state.moveTo(event);
    const rows = gap ? [] : this.state.rows();
    this.view.show(rows);
    const tokens = [0, 0];
    for (const row of rows) for (const [start, end, tier] of row.spans) tokens[tier] += end - start;
    byId("tree-figures").textContent = gap
      ? `The log lacks events ${gap[0]} to ${gap[1]}; the tree is known again from ${gap[1]} on.`
      : `${count(tokens[0] + tokens[1])} distinct tokens cached` +
        `${tokens[1] ? `, ${count(tokens[1])} of them on the host` : ""}, ` +
        `in ${count(rows.filter((row) => row.spans.length).length)} branches.`;
    this.showSurroundings(event, gap);
  }

  showSurroundings(event, gap) {
    const { data } = this;
    const row = countUpTo(data.event.number, event) - 1;
    const first = Math.max(0, row - NEARBY_ROWS), end = Math.min(data.event.number.length, row + NEARBY_ROWS + 1);
    const nearby = this.eventTable(Array.from({ length: end - first }, (_, i) => first + i));
    if (this.rowOf(event) >= 0) nearby.rows[row - first + 1].className = "current";
    byId("nearby").replaceChildren(nearby);
    const running = data.holders.filter(([, , began, ended]) => began <= event && (ended ?? Infinity) > event);
    const links = running.slice(0, MOST_NAMES).flatMap(([name, kind]) => [this.requestLink(name), ` (${kind}) `]);
    const heading = `Holders: ${count(running.length)}${running.length ? ", oldest first: " : ""}`;
    byId("running").replaceChildren(...(gap ? [] : [heading, ...links]));
  }

  eventLink(event) {
    return link(String(event), () => {
      this.goTo(event);
      byId("tree-section").scrollIntoView({ block: "nearest" });
    });
  }

  requestLink(id) {
    const name = this.data.names[id];
    return name === null ? "–" : link(element("bdi", {}, name), () => {
      this.search("request", name);
      byId("search").scrollIntoView({ block: "nearest" });
    });
  }

  eventTable(rows) {
    const { event, kinds, reasons, layout } = this.data;
    const place = (row) => (layout.groups.length > 1 ? `, group ${event.group[row]}` : "") + (event.tier[row] ? ", host" : "");
    return table(["event", "seconds", "kind", "request", "reason", "blocks"], rows.map((row) => [
      this.eventLink(event.number[row]), (event.ms[row] / 1000).toFixed(3), kinds[event.kind[row]],
      this.requestLink(event.request[row]), reasons[event.reason[row]],
      event.blocks[row] ? count(event.blocks[row]) + place(row) : "",
    ]));
  }

  search(by, query) {
    byId("search-by").value = by;
    byId("query").value = query;
    if (query === "") {
      const isNew = ([name]) => ["never_seen", "differs", "last_token", "max_reuse"].includes(name);
      const codes = this.data.causes.flatMap((cause, code) => (isNew(cause) ? [] : [code]));
      this.listWorst(codes, "misses of what had been seen");
    } else if (by === "block") this.findBlock(query.trim());
    else this.findRequest(query);
  }

  showResults(heading, ...parts) {
    byId("results").replaceChildren(element("p", {}, heading), ...parts);
    byId("results").scrollTop = 0;
  }

  listWorst(codes, title) {
    const found = this.data.requests
      .filter((request) => request[6])
      .map((request) => [request, total(request[5].map(([a, b, code]) => (codes.includes(code) ? b - a : 0)))])
      .filter(([, lost]) => lost)
      .sort((one, other) => other[1] - one[1]);
    const render = (part) => table(["request", "event", "tokens", "reused", "lost"], part.map(
      ([[event, name, , length, reused], lost]) =>
        [this.requestLink(name), this.eventLink(event), count(length), count(reused), count(lost)]));
    this.showResults(`${count(found.length)} requests lost tokens to ${title}.`, paged(found, render));
  }

  findRequest(query) {
    const { names, requests, event, scopes } = this.data;
    const id = names.indexOf(query);
    if (id < 0) {
      const alike = names.flatMap((name, i) => (name?.includes(query.trim()) ? [i] : []));
      const render = (part) => table(["request"], part.map((i) => [this.requestLink(i)]));
      this.showResults(`No request has this id; ${count(alike.length)} contain it.`, paged(alike, render));
      return;
    }
    const explain = ([number, , scope, length, reused, misses, counted]) => element("div", {},
      element("p", {}, "Admitted at event ", this.eventLink(number),
        ` (${scopes[scope]}): ${count(reused)} of ${count(length)} tokens reused.`,
        counted ? "" : " It is left out of the hit rate."),
      paged(misses, (part) => table(["tokens", "why", "event"], part.map(([start, end, , blamed, why]) =>
        [span(start, end), element("bdi", {}, why), blamed === null ? "" : this.eventLink(blamed)]))));
    const rows = [];
    for (let row = event.request.indexOf(id); row >= 0; row = event.request.indexOf(id, row + 1)) rows.push(row);
    this.showResults(
      `Request ${query}: ${count(rows.length)} events.`,
      paged(requests.filter((request) => request[1] === id), (part) => element("div", {}, ...part.map(explain))),
      paged(rows, (part) => this.eventTable(part)),
    );
  }

  findBlock(query) {
    if (!/^[0-9]+$/.test(query)) return this.showResults("A block is named by its number.");
    const { row, first, count: length } = this.data.range;
    const block = +query, rows = [];
    for (let i = 0; i < row.length; i++) {
      if (first[i] <= block && block < first[i] + length[i] && rows.at(-1) !== row[i]) rows.push(row[i]);
    }
    this.showResults(`Block ${query}: ${count(rows.length)} events.`, paged(rows, (part) => this.eventTable(part)));
  }
}

function paged(items, render) {
  const box = element("div", {});
  const show = (start) => {
    const end = Math.min(items.length, start + PAGE_ROWS);
    const starts = { first: 0, previous: Math.max(0, start - PAGE_ROWS), next: end < items.length ? end : start,
                     last: Math.max(start, items.length - PAGE_ROWS) };
    const links = Object.entries(starts).filter(([, to]) => to !== start)
      .flatMap(([label, to]) => [" ", link(label, () => show(to))]);
    const pager = links.length ? [element("p", { className: "quiet" }, `${span(start + 1, end + 1)}:`, ...links)] : [];
    box.replaceChildren(...pager, ...(items.length ? [render(items.slice(start, end))] : []));
  };
  show(0);
  return box;
}

loadData()
  .then((data) => new Report(data))
  .then(() => { document.body.dataset.state = "ready"; })
  .catch((error) => {
    byId("subtitle").textContent = `This page could not be shown: ${error}`;
    document.body.dataset.state = "failed";
  });
