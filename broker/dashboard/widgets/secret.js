// Shows a password or a token that cannot be read again. Only this dialog ever holds it.

import { access } from '../data/access.js';
import { h } from '../page/dom.js';
import { dialog } from './dialog.js';
import { name } from './text.js';

/**
 * @param {'password' | 'token'} kind
 * @param {string} owner
 * @param {string} secret
 */
export function showSecret(kind, owner, secret) {
  if (!access.login) return;
  dialog(`Copy the ${kind} now`, (close) => [
    h('div.body',
      h('p.subject', name(owner)),
      h('div.pair',
        h('code.secret', secret),
        h('button.primary', { autofocus: true, onclick: copy }, 'Copy')),
      h('p', `The broker keeps only a hash of this ${kind}, so it cannot show it again.`)),
    h('footer', h('button', { onclick: () => close() }, 'Done')),
  ]);
}

/** @param {{ currentTarget: HTMLElement }} event */
async function copy({ currentTarget: button }) {
  const secret = /** @type {HTMLElement} */ (button.previousElementSibling);
  getSelection()?.selectAllChildren(secret);
  // A page that came by plain HTTP from another machine has no `navigator.clipboard`.
  const written = navigator.clipboard?.writeText(secret.textContent ?? '');
  const isCopied = await written?.then(() => true, () => false) || document.execCommand('copy');
  button.replaceChildren(isCopied ? 'Copied' : 'Press Ctrl+C');
}
