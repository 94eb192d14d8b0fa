// The admin API, as whoever is signed in.

import { access, signOut } from './access.js';
import { Failure, send } from './http.js';

/** @typedef {import('./http.js').Options} Options */

/** The broker gives up on its store well before this. */
const READ_TIMEOUT_MS = 60_000;

/**
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
export async function request(method, path, options) {
  const { grant } = access;
  if (!grant) throw new Failure(401, 'Nobody is signed in.');
  // The browser would take such a level out of the path, and so ask for something else.
  if (path.split('/').some((level) => level === '.' || level === '..')) {
    throw new Failure(400, 'A browser cannot ask for a name that is one or two dots.');
  }
  try {
    return await send(grant.token, method, path, options);
  } catch (error) {
    const failure = Failure.of(error);
    if (failure.status === 401 && access.grant === grant) {
      signOut('The node no longer accepts this token.');
    }
    throw failure;
  }
}

/**
 * @param {string} path
 * @param {Options} options
 * @returns {Promise<any>}
 */
export async function get(path, options) {
  return (await request('GET', path, { timeoutMs: READ_TIMEOUT_MS, ...options })).json();
}

/**
 * @param {'POST' | 'DELETE'} method
 * @param {string} path
 * @param {Options} [options]
 * @returns {Promise<any>}
 */
export async function change(method, path, options = {}) {
  return (await request(method, path, options)).json();
}
