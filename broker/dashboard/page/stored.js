// The browser's storage, which its settings may deny. The page then works without.

/** @typedef {'localStorage' | 'sessionStorage'} Area */

/**
 * @param {Area} area
 * @param {string} name
 */
export function load(area, name) {
  try {
    return window[area].getItem(`keelmq.${name}`);
  } catch {
    return null;
  }
}

/**
 * @param {Area} area
 * @param {string} name
 * @param {string | null} value
 */
export function store(area, name, value) {
  try {
    if (value === null) window[area].removeItem(`keelmq.${name}`);
    else window[area].setItem(`keelmq.${name}`, value);
  } catch {
    // Without storage, the setting is lost when the page is reloaded.
  }
}
