// Draws the page from its state, at most once a frame.

import { render } from './dom.js';

/** @type {(() => import('./dom.js').Content) | null} */
let describe = null;
let isPending = false;

/** @type {string | null} */
let toFocus = null;

/** @param {() => import('./dom.js').Content} page */
export function show(page) {
  describe = page;
  redraw();
}

export function redraw() {
  if (isPending) return;
  isPending = true;
  requestAnimationFrame(draw);
}

/**
 * Moves the focus once the page has been drawn again.
 * @param {string} selector
 */
export function focusOn(selector) {
  toFocus = selector;
  redraw();
}

function draw() {
  isPending = false;
  if (!describe) return;
  const focused = document.activeElement;
  render(/** @type {HTMLElement} */ (document.getElementById('page')), describe());
  const asked = toFocus && document.querySelector(toFocus);
  toFocus = null;
  if (asked instanceof HTMLElement) {
    // A view that is taller than the window would lose its top margin.
    asked.focus({ preventScroll: asked.matches('main') });
  } else if (focused instanceof HTMLElement && focused !== document.activeElement) {
    // A row that changes its place loses the focus.
    focused.focus({ preventScroll: true });
  }
}
