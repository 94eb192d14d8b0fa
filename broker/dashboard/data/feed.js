// The newest messages of a tail. It connects again when it is cut off.

import { plural } from '../page/format.js';
import { redraw } from '../page/screen.js';
import { request } from './api.js';
import { Failure } from './http.js';

/** @typedef {import('./schema.js').TailLine} TailLine */
/** @typedef {import('./schema.js').Message & { time: string }} Heard */

/**
 * A message, or why some are missing here. `weight` is the length of its line.
 * @typedef {{ id: number, weight: number } & ({ message: Heard } | { gap: string })} Entry
 */

/**
 * @typedef {object} Feed
 * @property {'connecting' | 'live' | 'stopped'} state
 * @property {string} problem
 * @property {Entry[]} entries The oldest first.
 * @property {number} heard
 * @property {number} missed
 * @property {() => void} stop
 */

export const MAX_ENTRIES = 200;

/** The broker cuts payloads, but not topics and properties. */
const MAX_WEIGHT = 4 << 20;
const MAX_PAYLOAD = 4096;

const RETRY_MS = 2000;
const REDRAW_MS = 200;

/** The broker writes a line at least every 15 s. */
const SILENCE_MS = 40_000;

let nextId = 0;
let isRedrawDue = false;

/**
 * @param {string} filter
 * @returns {Feed}
 */
export function startFeed(filter) {
  let link = new AbortController();
  let timer = 0;
  /** @type {Feed} */
  const feed = { state: 'connecting', problem: '', entries: [], heard: 0, missed: 0, stop };

  function stop() {
    feed.state = 'stopped';
    clearTimeout(timer);
    link.abort();
    redraw();
  }

  function expectMore() {
    clearTimeout(timer);
    timer = setTimeout(() => link.abort(), SILENCE_MS);
  }

  async function listen() {
    link = new AbortController();
    expectMore();
    const query = { filter, max_payload: MAX_PAYLOAD };
    const response = await request('GET', 'tail', { query, signal: link.signal });
    Object.assign(feed, { state: 'live', problem: '' });
    redraw();
    for await (const lines of linesOf(response)) {
      expectMore();
      lines.forEach((line) => take(feed, JSON.parse(line), line.length));
      trim(feed.entries);
      redrawSoon();
    }
  }

  async function connect() {
    const failure = await listen().then(() => null, Failure.of);
    if (feed.state === 'stopped') return;
    if (feed.state === 'live') add(feed, { gap: 'The tail was cut off here' }, 0);
    trim(feed.entries);
    feed.state = 'connecting';
    feed.problem = failure?.message ?? feed.problem;
    clearTimeout(timer);
    if (failure && [400, 401, 414].includes(failure.status)) stop();
    else timer = setTimeout(connect, RETRY_MS);
    redraw();
  }

  connect();
  return feed;
}

/**
 * Yields the whole lines of each chunk.
 * @param {Response} response
 */
async function* linesOf({ body }) {
  if (!body) return;
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = '';
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split('\n');
    rest = lines.pop() ?? '';
    yield lines;
  }
}

/**
 * @param {Feed} feed
 * @param {TailLine} line
 * @param {number} weight
 */
function take(feed, line, weight) {
  if (line.type === 'message') {
    feed.heard += 1;
    add(feed, { message: line }, weight);
  } else if (line.type === 'dropped') {
    feed.missed += line.count;
    add(feed, { gap: `${plural(line.count, 'message')} came too fast to be shown` }, weight);
  } else if (line.type === 'end') {
    feed.problem = `The broker has ended the tail: ${line.reason}.`;
  }
}

/**
 * @param {Feed} feed
 * @param {{ message: Heard } | { gap: string }} content
 * @param {number} weight
 */
function add(feed, content, weight) {
  feed.entries.push({ id: nextId++, weight, ...content });
}

/** @param {Entry[]} entries */
function trim(entries) {
  entries.splice(0, entries.length - MAX_ENTRIES);
  let weight = entries.reduce((total, entry) => total + entry.weight, 0);
  while (weight > MAX_WEIGHT && entries.length > 1) weight -= entries.shift()?.weight ?? 0;
}

function redrawSoon() {
  if (isRedrawDue) return;
  isRedrawDue = true;
  setTimeout(() => {
    isRedrawDue = false;
    redraw();
  }, REDRAW_MS);
}
