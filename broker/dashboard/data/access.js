// Who is signed in. The token is kept for as long as the tab is open.

import { redraw } from '../page/screen.js';
import { load, store } from '../page/stored.js';
import { Failure, send } from './http.js';

/**
 * @typedef {object} Login
 * @property {string} token
 * @property {import('./schema.js').About} about
 * @property {AbortController} lifetime Aborted on signing out.
 */

const TIMEOUT_MS = 10_000;

export const access = {
  /** @type {Login | null} */
  login: null,
  /** Why nobody is signed in, if there is a reason to give. */
  refusal: '',
};

export function mayChange() {
  return access.login?.about.read_only === false;
}

/** The tenant that the token is confined to, if any. */
export function ownTenant() {
  return access.login?.about.tenant ?? null;
}

/** Signs in again after a page reload, if this tab has stored a token. */
export async function resume() {
  const token = load('sessionStorage', 'token');
  if (token) await signIn(token);
}

/** @param {string} token */
export async function signIn(token) {
  try {
    const response = await send(token, 'GET', 'about', { timeoutMs: TIMEOUT_MS });
    access.login = { token, about: await response.json(), lifetime: new AbortController() };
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
  access.login?.lifetime.abort();
  access.login = null;
  access.refusal = refusal;
  store('sessionStorage', 'token', null);
  redraw();
}
