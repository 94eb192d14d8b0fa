// Turns two readings of the nodes' counters into rates and percentiles.

/** @typedef {import('./schema.js').NodeStats} NodeStats */

/**
 * Rates are per second. A percentile is in seconds, and `null` if nothing was committed.
 * @typedef {{
 *   received: number, sent: number, bytesReceived: number, bytesSent: number,
 *   p50: number | null, p99: number | null,
 * }} Rates
 */

/**
 * A node counts only if it has run from one reading to the other, by its own clock.
 * @param {NodeStats[]} before
 * @param {NodeStats[]} after
 * @returns {Rates | null}
 */
export function ratesBetween(before, after) {
  const pairs = after.flatMap((now) => {
    const then = before.find((it) => it.node === now.node);
    const hasRun = then && then.uptime_seconds < now.uptime_seconds;
    return hasRun && then.bytes_received <= now.bytes_received ? [{ then, now }] : [];
  });
  if (pairs.length === 0) return null;

  /** @param {(node: NodeStats) => number} read */
  const rate = (read) => sum(pairs.map(({ then, now }) => (
    Math.max(0, read(now) - read(then)) / (now.uptime_seconds - then.uptime_seconds)
  )));
  const { bounds_seconds: bounds, counts } = pairs[0].now.commit_latency;
  const buckets = counts.map((_, index) => rate((it) => it.commit_latency.counts[index]));
  return {
    received: rate((it) => it.messages_received),
    sent: rate((it) => it.messages_sent),
    bytesReceived: rate((it) => it.bytes_received),
    bytesSent: rate((it) => it.bytes_sent),
    p50: percentile(bounds, buckets, 0.5),
    p99: percentile(bounds, buckets, 0.99),
  };
}

/**
 * Takes the values in a bucket to be spread evenly. Those past the last bound count as that bound.
 * @param {number[]} bounds
 * @param {number[]} buckets One more than there are bounds.
 * @param {number} share
 */
function percentile(bounds, buckets, share) {
  let rank = share * sum(buckets);
  if (rank === 0) return null;
  for (const [index, upper] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (rank <= buckets[index]) return lower + (upper - lower) * (rank / buckets[index]);
    rank -= buckets[index];
  }
  return bounds[bounds.length - 1];
}

/** @param {number[]} values */
function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}
