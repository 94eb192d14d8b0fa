// Numbers and times for people. What is not known is a dash.

/** @typedef {number | null | undefined} MaybeNumber */

export const UNKNOWN = '–';

const whole = new Intl.NumberFormat('en', { maximumFractionDigits: 0 });
const rough = new Intl.NumberFormat('en', { maximumSignificantDigits: 3 });
const time = new Intl.DateTimeFormat('en', { timeStyle: 'medium', hourCycle: 'h23' });
const day = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric' });

/** @type {[string, number][]} */
const TIME_UNITS = [['d', 86_400], ['h', 3600], ['m', 60], ['s', 1]];

/** @param {MaybeNumber} value */
export function count(value) {
  return typeof value === 'number' ? whole.format(value) : UNKNOWN;
}

/**
 * @param {number} value
 * @param {string} noun
 * @param {string} [nouns]
 */
export function plural(value, noun, nouns = `${noun}s`) {
  return `${count(value)} ${value === 1 ? noun : nouns}`;
}

/** @param {MaybeNumber} value */
export function compact(value) {
  return scaled(value, 1000, ['', 'k', 'M', 'G', 'T']);
}

/** @param {MaybeNumber} value */
export function bytes(value) {
  return scaled(value, 1024, [' B', ' KiB', ' MiB', ' GiB', ' TiB', ' PiB']);
}

/** @param {MaybeNumber} seconds */
export function latency(seconds) {
  return scaled(seconds && seconds * 1000, 1000, [' ms', ' s']);
}

/**
 * In its two largest units, as in `3m 12s`.
 * @param {MaybeNumber} seconds
 */
export function duration(seconds) {
  if (typeof seconds !== 'number') return UNKNOWN;
  const first = TIME_UNITS.findIndex(([, size]) => seconds >= size);
  if (first < 0) return '<1s';
  const [[unit, size], smaller] = TIME_UNITS.slice(first);
  const rest = smaller ? Math.floor((seconds % size) / smaller[1]) : 0;
  return `${Math.floor(seconds / size)}${unit}${rest ? ` ${rest}${smaller[0]}` : ''}`;
}

/** @param {number} epochMs */
export function clock(epochMs) {
  return time.format(epochMs);
}

/** @param {number} epochMs */
export function moment(epochMs) {
  return `${day.format(epochMs)}, ${clock(epochMs)}`;
}

/**
 * The API's names and errors begin in lower case. A URL, a path or a key at the start stays so.
 * @param {string} text
 */
export function capitalized(text) {
  return text.replace(/^[a-z](?=[a-z]*( |$))/, (first) => first.toUpperCase());
}

/**
 * @param {MaybeNumber} value
 * @param {number} base
 * @param {string[]} units
 */
function scaled(value, base, units) {
  if (typeof value !== 'number') return UNKNOWN;
  let [rest, index] = [value, 0];
  for (; rest >= 999.5 && index < units.length - 1; index++) rest /= base;
  return rough.format(rest) + units[index];
}
