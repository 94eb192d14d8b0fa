// Links to users, roles and tenants.

import { h } from '../page/dom.js';
import { link } from '../page/route.js';
import { name } from './text.js';

/**
 * @param {'user' | 'role' | 'tenant'} route
 * @param {string | null} id
 */
export function linkTo(route, id) {
  return id !== null && h('a', { href: link(route, { name: id }) }, name(id));
}
