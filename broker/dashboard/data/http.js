// One request to the admin API. The token travels in a header, and nowhere else.

import { capitalized } from '../page/format.js';
import { queryString } from '../page/route.js';

/**
 * @typedef {object} Options
 * @property {import('../page/route.js').Query} [query]
 * @property {unknown} [body] A file is sent as it is, and anything else as JSON.
 * @property {AbortSignal} [signal]
 * @property {number} [timeoutMs] For the headers of the answer. There is none by default.
 */

/** The `status` of a request that has had no answer. */
export const UNREACHABLE = 0;

export class Failure extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  /** @param {unknown} error Anything that a request or the reading of its body has thrown. */
  static of(error) {
    if (error instanceof Failure) return error;
    return new Failure(UNREACHABLE, 'The node does not answer.');
  }
}

/**
 * Throws a `Failure` for an answer that is not a success.
 * @param {string} token
 * @param {string} method
 * @param {string} path It follows `api/v1/`.
 * @param {Options} options
 */
export async function send(token, method, path, { query, body, signal, timeoutMs }) {
  const request = new AbortController();
  signal?.addEventListener('abort', () => request.abort(), { once: true });
  const timer = timeoutMs && setTimeout(() => request.abort(), timeoutMs);
  const type = body instanceof Blob ? 'application/octet-stream' : 'application/json';
  const response = await fetch(`api/v1/${path}${queryString(query)}`, {
    method,
    headers: { Authorization: `Bearer ${asBytes(token)}`, 'Content-Type': type },
    body: body instanceof Blob ? body : JSON.stringify(body),
    cache: 'no-store',
    signal: request.signal,
  }).finally(() => clearTimeout(timer));
  if (response.ok) return response;

  // A proxy's refusal is not JSON.
  const { error } = await response.json().catch(() => ({}));
  const cause = typeof error === 'string' ? error : `the answer was HTTP ${response.status}`;
  throw new Failure(response.status, capitalized(cause.replace(/\.?$/, '.')));
}

/**
 * A header takes one byte for each character, and a token file may hold any UTF-8.
 * @param {string} text
 */
function asBytes(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join('');
}
