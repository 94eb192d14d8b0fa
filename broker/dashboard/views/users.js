// The stored users, a page at a time, with a search.

import { ownTenant } from '../data/access.js';
import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { plural } from '../page/format.js';
import { link, remember } from '../page/route.js';
import { redraw } from '../page/screen.js';
import { formButton } from '../widgets/form.js';
import { badge } from '../widgets/layout.js';
import { linkTo } from '../widgets/links.js';
import { searchField } from '../widgets/search.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { addUserForm } from './user-forms.js';
import { userTabs } from './user-tabs.js';

/** @typedef {import('../data/schema.js').User} User */
/** @typedef {Record<'prefix' | 'tenant' | 'role', string | null>} Selection */

/** @type {import('../page/route.js').View} */
export function users(params, until) {
  /** @type {Selection} */
  const selection = {
    prefix: params.get('prefix'),
    tenant: ownTenant() ? null : params.get('tenant'),
    role: params.get('role'),
  };
  /** @type {import('../data/pages.js').Pages<{ users: User[], total: number }>} */
  const list = pages('users', () => selection, until, 'users');

  /** @type {(label: string, key: keyof Selection) => import('../page/dom.js').Content} */
  const search = (label, key) => searchField(label, selection[key], (text) => {
    if (until.aborted) return;
    remember(Object.assign(selection, { [key]: text }));
    list.restart();
    redraw();
  });
  const searches = [
    search('Name starts with', 'prefix'),
    !ownTenant() && search('Tenant', 'tenant'),
    search('Role', 'role'),
  ];

  return () => [
    userTabs('users', formButton('Add user', () => addUserForm(selection.tenant), 'primary')),
    h('section.card',
      h('div.toolbar.searches', searches,
        list.page.data && h('span.faint', `${plural(list.page.data.total, 'user')} in all`)),
      h('div', { class: list.isTurning() && 'stale' },
        loaded(list.page, ({ users: all }) => (all.length > 0 ? rows(all) : nothing(selection)))),
      pager(list)),
  ];
}

/** @param {User} user */
export function standing({ disabled, overlap_seconds: overlap }) {
  if (disabled) return badge('plain', 'Disabled');
  return overlap === null ? badge('good', 'Enabled') : badge('info', 'Rotating');
}

/** @param {User[]} all */
function rows(all) {
  return table('Users', [
    { title: 'Name', kind: 'text', cell: (it) => linkTo('user', it.name) },
    {
      title: 'Roles',
      kind: 'text extra',
      cell: ({ roles }) => (roles.length > 0 ? name(roles.join(', ')) : h('span.faint', 'None')),
    },
    !ownTenant() && { title: 'Tenant', kind: 'extra', cell: (it) => it.tenant && name(it.tenant) },
    { title: 'Client id', kind: 'extra', cell: (it) => it.client_id && name(it.client_id) },
    { title: 'State', cell: standing },
  ], all, (it) => it.name);
}

/** @param {Selection} selection */
function nothing({ prefix, tenant, role }) {
  if (!prefix && !tenant && !role) {
    return empty('users', 'No stored users', 'Those who log in another way are not listed here.');
  }
  const href = link('user', { name: prefix });
  return empty('search', 'No user matches', 'A tenant or a role needs its whole name. ',
    prefix && !ownTenant() && h('a', { href }, 'Check the rights of a user that is not stored.'));
}
