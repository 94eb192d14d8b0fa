// The search fields above a list. What they hold is kept in the URL.

import { h } from '../page/dom.js';
import { icon } from './icons.js';

/** A search may walk a whole list, so it waits for a pause in the typing. */
const TYPING_MS = 250;

/**
 * Returns the same element for every draw, which leaves what is typed alone.
 * @param {string} label
 * @param {string | null} value What it starts with.
 * @param {(text: string | null) => void} search
 */
export function searchField(label, value, search) {
  let typing = 0;

  /** @param {{ target: HTMLInputElement }} event */
  function oninput({ target }) {
    clearTimeout(typing);
    typing = setTimeout(() => search(target.value || null), TYPING_MS);
  }

  return h('label.search', icon('search'), h('input', {
    type: 'search',
    placeholder: label,
    'aria-label': label,
    autocapitalize: 'off',
    value,
    oninput,
  }));
}
