// Calls the admin API with the signed-in user's token.

import { access, signOut } from './access.js';
import { Failure, send } from './http.js';

/** @typedef {import('./http.js').Options} Options */

/** Well above the broker's own timeout for its store, so that its error arrives first. */
const READ_TIMEOUT_MS = 60_000;

/**
 * @param {string} method
 * @param {string} path
 * @param {Options} options
 */
export async function request(method, path, options) {
  const { login } = access;
  if (!login) throw new Failure(401, 'Nobody is signed in.');
  // The browser would resolve `.` and `..` in the path, and so request another resource.
  if (path.split('/').some((level) => level === '.' || level === '..')) {
    throw new Failure(400, 'A browser cannot ask for a name that is one or two dots.');
  }
  try {
    return await send(login.token, method, path, options);
  } catch (error) {
    const failure = Failure.of(error);
    if (failure.status === 401 && access.login === login) {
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
 * Like `get`, but `null` if there is no such thing.
 * @param {string} path
 * @param {Options} options
 */
export function find(path, options) {
  return get(path, options).catch((error) => {
    if (Failure.of(error).status === 404) return null;
    throw error;
  });
}

/**
 * For what is added by a PUT, which would replace its namesake without a word.
 * @param {string} path
 * @param {string} noun
 */
export async function checkUnused(path, noun) {
  if (await find(path, {})) throw new Failure(409, `There is a ${noun} of this name already.`);
}

/**
 * @param {string} collection
 * @param {string} name
 */
export function pathOf(collection, name) {
  return `${collection}/${encodeURIComponent(name)}`;
}

/**
 * It waits for as long as the change takes.
 * @param {'POST' | 'PUT' | 'PATCH' | 'DELETE'} method
 * @param {string} path
 * @param {Options} [options]
 * @returns {Promise<any>}
 */
export async function change(method, path, options = {}) {
  return (await request(method, path, options)).json();
}
