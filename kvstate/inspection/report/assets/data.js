"use strict";
// The log as the page has it: an overview, and chapters that are unpacked when they are needed.
// A table is an object of columns, and most have a sorted column `event`.

const MOST_PARTS_KEPT = 24;

// The inverse of `pack` in columns.py.
async function unpack(name) {
  const text = byId(`part-${name}`).textContent;
  const packed = Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  let from = bytes.indexOf(10) + 1;
  const part = JSON.parse(new TextDecoder().decode(bytes.subarray(0, from)));
  for (const [table, column, length, width, isStepped] of part.columns) {
    (part[table] ??= {})[column] = unpackColumn(bytes.subarray(from), length, width, isStepped);
    from += length * width;
  }
  return part;
}

function unpackColumn(planes, length, width, isStepped) {
  const column = new Float64Array(length);
  for (let plane = 1, worth = 128; plane < width; plane++, worth *= 256) {
    for (let row = 0, from = plane * length; row < length; row++) column[row] += worth * planes[from + row];
  }
  for (let row = 0, last = 0; row < length && width; row++) {
    const size = column[row] + (planes[row] >> 1);
    column[row] = last = (planes[row] & 1 ? -size - 1 : size) + (isStepped ? last : 0);
  }
  return column;
}

// How many of the sorted values are less than `value`.
function countBelow(sorted, value) {
  let low = 0, high = sorted.length;
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const rowsBetween = (table, start, stop) => [countBelow(table.event, start), countBelow(table.event, stop)];
const rowAt = (table, event) => countBelow(table.event, event + 1) - 1; // the last one by then
const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

function range(first, end, test = () => true) {
  const numbers = [];
  for (let number = first; number < end; number++) if (test(number)) numbers.push(number);
  return numbers;
}

function entry(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

class Log {
  constructor(overview) {
    Object.assign(this, overview);
    this.parts = new Map();
    // A size cap may have removed all but the last few of a billion events.
    this.first = this.gaps[0]?.[0] === 0 ? this.gaps[0][1] : 0;
    // What can run full: an arena, which is counted in bytes, or else each space of ids.
    this.pools = range(0, this.blockBytes ? 1 : this.spaces.length).map((i) => this[`pool${i}`]);
    this.amount = this.blockBytes ? bytes : count;
    // Charts go by event if the clock stood still, or is no time of day.
    this.hasTime = this.clock.ms.at(-1) > 0 && this.began >= 0 && this.began + this.clock.ms.at(-1) < 2e14;
  }

  part(name) {
    const part = this.parts.get(name) ?? unpack(name);
    this.parts.delete(name);
    this.parts.set(name, part);
    if (this.parts.size > MOST_PARTS_KEPT) this.parts.delete(this.parts.keys().next().value);
    return part;
  }

  chapterOf(event) {
    return Math.max(0, countBelow(this.chapters, event + 1) - 1);
  }

  msOf(event) {
    return this.clock.ms[Math.max(0, rowAt(this.clock, event))];
  }

  // An event's place along a chart, and the first event at or after a place.
  xOf(event) {
    return this.hasTime ? Math.round(this.began) + this.msOf(event) : event;
  }

  eventFrom(x) {
    if (!this.hasTime) return clamp(Math.ceil(x), this.first, this.now + 1);
    return this.clock.event[countBelow(this.clock.ms, x - Math.round(this.began))] ?? this.now + 1;
  }

  gapAt(event) {
    return this.gaps.find(([first, last]) => first <= event && event < last);
  }

  // The row of a pool with the largest share held, of those that hold during these events.
  fullest(pool, start, stop) {
    const { event, held, size } = this.pools[pool];
    let best = Math.max(0, countBelow(event, start + 1) - 1);
    for (let row = best, end = countBelow(event, stop); row < end; row++) {
      if (held[row] * size[best] > held[best] * size[row]) best = row;
    }
    return best;
  }

  sizesAt(event) {
    return this.pools.map((pool) => pool.size[Math.max(0, rowAt(pool, event))]);
  }

  // A group's blocks in the pools' unit.
  weigh(blocks, group) {
    return blocks * (this.blockBytes?.[group] ?? 1);
  }

  // Events as objects: those of a chapter whose row passes the test.
  async eventsOf(chapter, test) {
    const { event: table } = await this.part(`events${chapter}`), found = [];
    for (let row = 0; row < table.event.length; row++) {
      if (test(table, row)) found.push(Object.fromEntries(Object.keys(table).map((key) => [key, table[key][row]])));
    }
    return found;
  }

  async admissionsOf(chapter, test) {
    const { admissions } = await this.part(`admissions${chapter}`);
    return admissions
      .map(([event, name, scope, tokens, reused, counted, misses, divergence, storeNotes]) =>
        ({ event, name, scope, tokens, reused, counted, misses, divergence, storeNotes }))
      .filter(test);
  }
}
