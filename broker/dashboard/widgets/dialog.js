// Modal dialogs. The browser keeps the focus inside one, and gives it back afterwards.

import { access } from '../data/access.js';
import { h, render } from '../page/dom.js';
import { icon } from './icons.js';

/** @typedef {import('../page/dom.js').Content} Content */

/**
 * Leaving the view, or being signed out, closes it like the Escape key.
 * @param {string} title
 * @param {(close: (answer?: string) => void) => Content | HTMLElement} body An element draws
 *   itself.
 * @returns {Promise<string>} The answer, which is empty unless one was given.
 */
export function dialog(title, body) {
  const [element, open] = [document.createElement('dialog'), new AbortController()];
  const close = (answer = '') => element.close(answer);
  element.setAttribute('aria-label', title);
  const content = body(close);
  render(element, [
    h('header', h('h2', title),
      h('button.bare', { 'aria-label': 'Close', onclick: () => close() }, icon('close'))),
    !(content instanceof HTMLElement) && content,
  ]);
  if (content instanceof HTMLElement) element.append(content);
  addEventListener('hashchange', () => close(), { signal: open.signal });
  access.login?.lifetime.signal.addEventListener('abort', () => close(), { signal: open.signal });
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.onclose = () => {
      open.abort();
      element.remove();
      resolve(element.returnValue);
    };
  });
}

/**
 * @param {string} verb
 * @param {{ title: string, subject?: Content, effect: Content }} question
 */
export async function confirmed(verb, { title, subject, effect }) {
  const answer = await dialog(title, (close) => [
    h('div.body', subject && h('p.subject', subject), h('p', effect)),
    h('footer',
      h('button', { autofocus: true, onclick: () => close() }, 'Cancel'),
      h('button.primary.danger', { onclick: () => close('yes') }, verb)),
  ]);
  return answer === 'yes';
}
