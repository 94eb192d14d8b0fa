// Keeps an answer of the API fresh for as long as a view shows it.

import { redraw } from '../page/screen.js';
import { get } from './api.js';
import { Failure } from './http.js';

/**
 * @template T
 * @typedef {object} Poll
 * @property {T | null} data The last answer. It outlasts a failure that may pass.
 * @property {Failure | null} failure
 * @property {() => Promise<void>} refresh
 */

/** A slow answer, such as a walk of a million sessions, is followed by a rest this much longer. */
const REST_FACTOR = 5;
const MAX_REST_MS = 30_000;

/** @type {Set<() => Promise<void>>} */
const running = new Set();

/**
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @param {AbortSignal} until
 * @param {{ everyMs?: number, isVital?: boolean }} options One that is vital keeps its pace, also
 *   in a hidden tab.
 * @returns {Poll<T>}
 */
export function poll(load, until, { everyMs = 2000, isVital = false } = {}) {
  /** @type {Poll<T>} */
  const state = { data: null, failure: null, refresh };
  let round = new AbortController();
  let timer = 0;

  function cancel() {
    clearTimeout(timer);
    round.abort();
  }

  function tick() {
    if (document.hidden && !isVital) timer = setTimeout(tick, everyMs);
    else refresh();
  }

  async function refresh() {
    cancel();
    if (until.aborted) return;
    round = new AbortController();
    const [{ signal }, started] = [round, performance.now()];
    const outcome = await load(signal).then((data) => ({ data, failure: null }), (error) => {
      const failure = Failure.of(error);
      return { data: failure.status >= 400 && failure.status < 500 ? null : state.data, failure };
    });
    if (signal.aborted) return;
    Object.assign(state, outcome);
    const earnedMs = isVital || outcome.failure ? 0 : REST_FACTOR * (performance.now() - started);
    timer = setTimeout(tick, Math.max(everyMs, Math.min(earnedMs, MAX_REST_MS)));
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
