// A tenant's usage, with the recent history of its connections and its message rate.

import { pathOf } from './api.js';
import { read, record } from './monitor.js';
import { poll } from './poll.js';

/** @typedef {import('./schema.js').Tenant} Tenant */
/** @typedef {Tenant & { time: number, rate: number | null }} Reading `rate` is per second. */
/** @typedef {ReturnType<typeof startTenantMonitor>} TenantMonitor */

/** A reading that follows a change at once is too close to the last to give a rate. */
const MIN_INTERVAL_MS = 1000;

/**
 * @param {string} name
 * @param {AbortSignal} until
 */
export function startTenantMonitor(name, until) {
  /** @type {import('./monitor.js').History<Reading>} */
  const history = [];
  /** @type {import('./poll.js').Poll<Reading>} */
  const tenant = poll(async (signal) => {
    /** @type {Tenant} */
    const now = await read(pathOf('tenants', name), { signal }, history);
    const [time, before] = [Date.now(), tenant.failure ? null : tenant.data];
    const reading = { ...now, time, rate: before && rateSince(before, now, time) };
    record(history, reading);
    return reading;
  }, until, { isEssential: true });
  return { tenant, history };
}

/**
 * @param {Reading} before
 * @param {Tenant} now
 * @param {number} time
 */
function rateSince(before, now, time) {
  const [messages, elapsedMs] = [now.usage.messages - before.usage.messages, time - before.time];
  if (elapsedMs < MIN_INTERVAL_MS) return before.rate;
  // The count falls when a node stops.
  return messages < 0 ? null : messages / (elapsedMs / 1000);
}
