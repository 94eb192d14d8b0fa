// Who is signed in. The token is kept for as long as the tab is open.

import { redraw } from '../page/screen.js';
import { recall, store } from '../page/stored.js';
import { Failure, send } from './http.js';

/**
 * @typedef {object} Grant
 * @property {string} token
 * @property {import('./schema.js').About} about
 * @property {AbortController} life Aborted on signing out.
 */

const TIMEOUT_MS = 10_000;

export const access = {
  /** @type {Grant | null} */
  grant: null,
  /** Why nobody is signed in, if there is a reason to give. */
  refusal: '',
};

export function mayChange() {
  return access.grant?.about.read_only === false;
}

/** Signs in with the token from before the page was loaded, if there is one. */
export async function resume() {
  const token = recall('sessionStorage', 'token');
  if (token) await signIn(token);
}

/** @param {string} token */
export async function signIn(token) {
  try {
    const response = await send(token, 'GET', 'about', { timeoutMs: TIMEOUT_MS });
    access.grant = { token, about: await response.json(), life: new AbortController() };
    access.refusal = '';
    store('sessionStorage', 'token', token);
  } catch (error) {
    const { status, message } = Failure.of(error);
    if (status === 401) signOut('This is not a token of this node.');
    else access.refusal = message;
  }
  redraw();
}

export function signOut(refusal = '') {
  access.grant?.life.abort();
  access.grant = null;
  access.refusal = refusal;
  store('sessionStorage', 'token', null);
  redraw();
}
