// The view lives in the address, so a link, a reload and Back all show what was seen.

const address = {
  read: () => Object.fromEntries(new URLSearchParams(location.hash.slice(1))),

  // A change of null removes its key.
  with(changes) {
    const pairs = Object.entries({ ...this.read(), ...changes }).filter(([, value]) => value !== null);
    return `#${new URLSearchParams(pairs)}`;
  },

  // Other rows make a page's number meaningless, so only paging keeps those.
  after(changes) {
    const isPaging = Object.keys(changes).every((key) => key.endsWith(".page"));
    const pages = Object.keys(this.read()).filter((key) => key.endsWith(".page") && !isPaging);
    return this.with({ ...Object.fromEntries(pages.map((key) => [key, null])), ...changes });
  },
};

// What the address asks for, within what the log has.
function viewOf(log, asked) {
  const number = (key, least, most, usual) => (/^\d+$/.test(asked[key]) ? clamp(+asked[key], least, most) : usual);
  const start = number("start", log.first, log.now, log.first), from = number("from", log.first, log.now, log.first);
  const cause = log.causes.findIndex(({ name }) => name === asked.cause);
  return {
    asked, start, from,
    stop: number("stop", start + 1, log.now + 1, log.now + 1),
    to: number("to", from + 1, log.now + 1, log.now + 1), // with `from`, the events that the charts show
    hasPeriod: "start" in asked || "stop" in asked,
    at: number("at", 0, log.now, log.now),
    scope: /^\d+$/.test(asked.scope) && +asked.scope < log.scopes.length ? +asked.scope : null,
    cause: cause < 0 ? null : cause,
    space: number("space", 0, log.pools.length - 1, 0),
    query: asked.find ?? "",
    zone: asked.zone === "local" ? undefined : "UTC",
  };
}
