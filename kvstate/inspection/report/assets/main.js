// Drawing the view that the address names, and the controls that change it.

let report;

class Report {
  constructor(log) {
    this.log = log;
    this.drawn = new Map(); // by section: what it was last drawn for
    this.showHeader();
    this.listen();
  }

  // `target` is the section to bring into view.
  go(changes, target = null) {
    const next = address.after(changes);
    if (next !== (location.hash || "#")) history.pushState(null, "", next);
    return this.show(address.read(), target);
  }

  // Of the views that are asked for while one is drawn, only the last is drawn next.
  async show(asked, target = null) {
    this.wanted = { asked, target };
    if (this.isDrawing) return;
    this.isDrawing = true;
    document.body.dataset.state = "loading";
    try {
      for (let next; next !== this.wanted;) await this.draw(next = this.wanted);
      document.body.dataset.state = "ready";
    } catch (error) {
      fail(error);
    }
    this.isDrawing = false;
  }

  async draw({ asked, target }) {
    const { log } = this, view = viewOf(log, asked), period = ["start", "stop", "scope"];
    const focused = document.activeElement, home = focused.closest("section, header, #filters");
    const gridId = focused.closest(".grid")?.dataset.grid;
    const sections = [
      [showFound, ["find", "zone", "like", "request", "misses", "block"]],
      [this.showCharts, ["from", "to", "scope", "space", "zone"]],
      [showFigures, [...period, "space", "cause"]],
      [showMissed, [...period, "cause", "zone", "missed", "evictors"]],
      [showScopes, [...period, "pairs"]],
      [showBreaks, [...period, "breaks"]],
      [showMoment, ["at", "scope", "zone", "holders", "tree"]],
    ];
    this.showControls(view);
    for (const [section, prefixes] of sections) {
      const needs = JSON.stringify(Object.entries(asked).filter(([key]) => prefixes.some((prefix) => key.startsWith(prefix))));
      if (this.drawn.get(section) !== needs) await section.call(this, log, view);
      this.drawn.set(section, needs);
    }
    for (const chart of this.charts) chart.mark(view);
    if (target && !byId(target).hidden) this.visit(target);
    else if (!focused.isConnected || !focused.checkVisibility()) this.refocus(focused.dataset.key, gridId, home);
  }

  visit(id) {
    byId(id).scrollIntoView();
    byId(id).focus({ preventScroll: true });
  }

  // The link that had the focus was drawn anew, or is gone.
  refocus(key, gridId, home) {
    const box = home.querySelector(`[data-grid="${gridId}"]`) ?? home, links = [...box.querySelectorAll("a")];
    const heir = links.find((node) => node.dataset.key === key) ?? (gridId && links.at(-1)) ?? home;
    (heir.checkVisibility() ? heir : byId("query")).focus({ preventScroll: true });
  }

  showHeader() {
    const { log } = this;
    document.title = visible(`${log.log}: kvstate report`);
    fill("title", element("bdi", {}, log.log));
    fill("warnings", log.warnings.map((warning) => element("li", {}, warning)));
    fill("privacy", log.hasText ? "This page quotes prompts. " : "",
      log.hidesSalts ? "Salts are hidden; kvstate summary lists each beside its alias." : "");
    fill("space", log.spaces.map(({ groups }, i) => element("option", { value: i }, `group ${groups}`)));
    byId("space").hidden = log.pools.length < 2;
    byId("local").parentNode.hidden = !log.hasTime;
    Object.assign(byId("slider"), { min: log.first, max: log.now });
    fill("tree-legend", ["held", "idle", "host"].map((name) => labelled(name)),
      labelled("stored by this event", COLORS.reused), labelled("removed by this event", COLORS.evicted));
  }

  showCharts(log, view) {
    this.charts = [hitChart(log, view), occupancyChart(log, view)];
  }

  showControls(view) {
    const { log } = this, zone = view.zone ?? "local time";
    const time = (event) => clockOf(log.xOf(event), view.zone).slice(0, 2).join(" ");
    const stretch = (start, stop) => `events ${span(start, stop)}`;
    fill("subtitle", log.hasTime ? `${time(log.first)} to ${time(log.now)} ${zone}; ` : "", `${stretch(log.first, log.now + 1)}; `,
      `${log.sizesAt(log.now).map(log.amount).join(" + ")}${log.blockBytes ? " in" : ""} blocks of ${log.blockSize} tokens.`);
    const chip = (what, content, changes) => {
      const remove = link("×", changes);
      remove.ariaLabel = `Clear the ${what}`;
      return element("span", { className: "chip" }, content, remove);
    };
    const when = log.hasTime ? `${stretchText(log, view, log.xOf(view.start), log.xOf(view.stop - 1))}, ` : "";
    const isZoomed = "from" in view.asked, isOnPeriod = view.from === view.start && view.to === view.stop;
    fill("filters",
      view.hasPeriod ? chip("period", when + stretch(view.start, view.stop), { start: null, stop: null, from: null, to: null })
        : element("span", { className: "quiet" }, "The whole log. Click or drag on a chart to choose a period."),
      view.scope === null ? [] : chip("scope", named(log.scopes[view.scope]), { scope: null }),
      view.cause === null ? [] : chip("cause", log.causes[view.cause].name, { cause: null }),
      view.hasPeriod && !isOnPeriod ? link("Zoom in", { from: view.start, to: view.stop }) : [],
      isZoomed ? link("Zoom out", { from: null, to: null }) : []);
    fill("moment-time", log.hasTime && !log.gapAt(view.at) ? `${time(view.at)} ${zone}` : "");
    byId("slider").value = view.at;
    byId("space").value = view.space;
    byId("local").checked = !view.zone;
    // A box keeps what was typed into it until its part of the view changes.
    if (view.at !== this.at) {
      byId("event").value = view.at;
      fill("event-error");
    }
    if (view.query !== this.query) byId("query").value = view.query;
    Object.assign(this, { at: view.at, query: view.query });
  }

  listen() {
    const { log } = this;
    window.onpopstate = () => this.show(address.read());
    window.onresize = () => {
      if (this.charts[0].width === byId("hits").clientWidth) return;
      this.drawn.delete(this.showCharts);
      this.show(address.read());
    };
    for (const node of document.querySelectorAll("[data-visit]")) node.onclick = () => this.visit(node.dataset.visit);
    byId("search").onsubmit = (submit) => {
      submit.preventDefault();
      this.go({ find: byId("query").value || null });
    };
    byId("close").onclick = () => this.go({ find: null });
    byId("space").onchange = ({ target }) => this.go({ space: target.value });
    byId("local").onchange = ({ target }) => this.go({ zone: target.checked ? "local" : null });
    byId("slider").oninput = ({ target }) => this.show({ ...address.read(), at: target.value });
    byId("slider").onchange = ({ target }) => this.slideTo(target.value);
    byId("event-form").onsubmit = byId("event").onchange = (submit) => {
      submit.preventDefault();
      const typed = byId("event").value.replace(/[\s,]/g, ""), isKnown = /^\d+$/.test(typed) && +typed <= log.now;
      fill("event-error", isKnown ? "" : `The log's events are ${log.first} to ${log.now}.`);
      if (isKnown) this.go({ at: this.at = +typed });
    };
  }

  // A run of steps with the slider is one step for Back.
  slideTo(at) {
    const next = address.after({ at });
    history[history.state === "slid" ? "replaceState" : "pushState"]("slid", "", next);
    this.show({ ...address.read(), at });
  }
}

function fail(error) {
  byId("subtitle").textContent = `This page could not be shown: ${error}`;
  document.body.dataset.state = "failed";
  console.error(error);
}

unpack("overview").then((overview) => {
  report = new Report(new Log(overview));
  const asked = address.read(), isOfMoment = asked.at && !asked.start && !asked.find;
  return report.show(asked, isOfMoment ? "moment" : null);
}).catch(fail);
