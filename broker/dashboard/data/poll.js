// Keeps an answer of the API fresh for as long as a view shows it.

import { redraw } from '../page/screen.js';
import { get } from './api.js';
import { Failure } from './http.js';

/**
 * @template T
 * @typedef {object} Poll
 * @property {T | null} data The last answer. It is kept after a failure, except after a 4xx.
 * @property {Failure | null} failure
 * @property {() => Promise<void>} refresh
 */

/** After a slow answer, polling pauses for this many times as long as the answer took. */
const PAUSE_FACTOR = 5;
const MAX_PAUSE_MS = 30_000;

/** @type {Set<() => Promise<void>>} */
const running = new Set();

/**
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @param {AbortSignal} until
 * @param {{ everyMs?: number, isEssential?: boolean }} options An essential poll never slows down,
 *   even in a hidden tab.
 * @returns {Poll<T>}
 */
export function poll(load, until, { everyMs = 2000, isEssential = false } = {}) {
  /** @type {Poll<T>} */
  const state = { data: null, failure: null, refresh };
  let request = new AbortController();
  let timer = 0;

  function cancel() {
    clearTimeout(timer);
    request.abort();
  }

  function tick() {
    if (document.hidden && !isEssential) timer = setTimeout(tick, everyMs);
    else refresh();
  }

  async function refresh() {
    cancel();
    if (until.aborted) return;
    request = new AbortController();
    const [{ signal }, started] = [request, performance.now()];
    const outcome = await load(signal).then((data) => ({ data, failure: null }), (error) => {
      const failure = Failure.of(error);
      return { data: failure.status >= 400 && failure.status < 500 ? null : state.data, failure };
    });
    if (signal.aborted) return;
    Object.assign(state, outcome);
    const elapsedMs = performance.now() - started;
    const pauseMs = isEssential || outcome.failure ? 0 : PAUSE_FACTOR * elapsedMs;
    timer = setTimeout(tick, Math.max(everyMs, Math.min(pauseMs, MAX_PAUSE_MS)));
    redraw();
  }

  running.add(refresh);
  until.addEventListener('abort', () => {
    cancel();
    running.delete(refresh);
  });
  refresh();
  return state;
}

/**
 * @param {string} path
 * @param {import('../page/route.js').Query} query
 * @param {AbortSignal} until
 * @returns {Poll<any>}
 */
export function watch(path, query, until) {
  return poll((signal) => get(path, { query, signal }), until);
}

/** After a change, so that the page shows it at once. */
export function refreshAll() {
  running.forEach((refresh) => refresh());
}
