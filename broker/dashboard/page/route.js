// The view and its settings are in the URL's fragment, as in `#/session?id=meter-7`.

/** @typedef {Record<string, string | number | boolean | null | undefined>} Query */

/**
 * Starts a view, and returns what draws it. `signal` is aborted once it is left.
 * @typedef {(params: URLSearchParams, signal: AbortSignal) => () => Content} View
 */
/** @typedef {import('./dom.js').Content} Content */

export function currentRoute() {
  const [name, ...query] = location.hash.replace(/^#\/?/, '').split('?');
  return { name: name || 'overview', params: new URLSearchParams(query.join('?')) };
}

/**
 * @param {string} name
 * @param {Query} [query]
 */
export function link(name, query) {
  return `#/${name}${queryString(query)}`;
}

/**
 * Keeps a view's settings for a reload and for the back button, without starting it again.
 * @param {Query} query
 */
export function remember(query) {
  history.replaceState(null, '', link(currentRoute().name, query));
}

/** @param {Query} query What is `null` or `undefined` is left out. */
export function queryString(query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const text = new URLSearchParams(given.map(([name, value]) => [name, `${value}`])).toString();
  return text && `?${text}`;
}
