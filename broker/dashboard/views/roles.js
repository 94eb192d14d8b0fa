// The roles: their list, and each with all of its rules.

import { ownTenant } from '../data/access.js';
import { change, checkUnused, pathOf } from '../data/api.js';
import { pages } from '../data/pages.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { count, plural } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { field, formButton, linesField, linesOf, textOf } from '../widgets/form.js';
import { backLink, card, heading, tag } from '../widgets/layout.js';
import { linkTo } from '../widgets/links.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name, whole } from '../widgets/text.js';
import { nameField, newName } from './user-forms.js';
import { userTabs } from './user-tabs.js';

/** @typedef {import('../data/schema.js').Role} Role */

/** @type {{ key: 'publish' | 'subscribe' | 'deny', title: string, hint: string }[]} */
const LISTS = [
  { key: 'publish', title: 'Publish', hint: 'The topics that its users may publish to.' },
  { key: 'subscribe', title: 'Subscribe', hint: 'The topics that its users may receive.' },
  { key: 'deny', title: 'Deny', hint: 'Forbidden both ways, whatever any role grants.' },
];

/** @type {import('../page/route.js').View} */
export function roles(_, until) {
  /** @type {import('../data/pages.js').Pages<{ roles: Role[] }>} */
  const list = pages('roles', () => ({}), until);
  return () => [
    userTabs('roles', formButton('Add role', () => roleForm(null), 'primary')),
    h('section.card', loaded(list.page, ({ roles: all }) => rows(all)), pager(list)),
  ];
}

/** @type {import('../page/route.js').View} */
export function role(params, until) {
  const id = params.get('name') ?? '';
  /** @type {import('../data/poll.js').Poll<Role>} */
  const found = watch(pathOf('roles', id), {}, until);
  return () => {
    const it = found.data;
    return [
      backLink('Roles', link('roles')),
      heading(name(id),
        it && [usersLink(it, plural(it.users, 'user')), tenantTag(it)],
        it && [formButton('Edit', () => roleForm(it)), deleteButton(it, until)]),
      loaded(found, (shown) => LISTS.map(({ key, title, hint }) => (
        card(title, h('span.faint', hint), rules(shown[key]))
      ))),
    ];
  };
}

/** @param {Role[]} all */
function rows(all) {
  if (all.length === 0) {
    return empty('users', 'No roles', 'A role names the topics that its users may use.');
  }
  return table('Roles', [
    {
      title: 'Name',
      kind: 'text',
      cell: (it) => h('span.pair', linkTo('role', it.name), tenantTag(it)),
    },
    ...LISTS.map(({ key, title }) => ({
      title,
      kind: 'extra',
      cell: (/** @type {Role} */ it) => firstRule(it[key]),
    })),
    { title: 'Users', kind: 'number', cell: (it) => usersLink(it, count(it.users)) },
  ], all, (it) => it.name);
}

/** @param {string[]} filters */
function firstRule([first, ...others]) {
  return first && h('span.pair.rule', h('code.name', name(first)),
    others.length > 0 && tag(`+${count(others.length)}`));
}

/** @param {string[]} filters */
function rules(filters) {
  return h('ul.rules', filters.length > 0
    ? filters.map((filter) => h('li.mono', whole(filter)))
    : h('li.faint', 'No rules'));
}

/** @param {Role} it */
function tenantTag({ tenant }) {
  return tenant !== null && !ownTenant() && tag(name(tenant));
}

/**
 * @param {Role} it
 * @param {string} label
 */
function usersLink(it, label) {
  return h('a', { href: link('users', { role: it.name }) }, label);
}

/**
 * @param {Role | null} old
 * @returns {import('../widgets/form.js').Form}
 */
function roleForm(old) {
  return {
    title: old ? 'Edit the role' : 'Add a role',
    verb: old ? 'Save' : 'Add',
    fields: () => [
      old ? h('p.subject', name(old.name)) : nameField(),
      h('p.faint', 'Write a topic filter on each line. ', h('code', '%c'),
        ' stands for the client id, and ', h('code', '%u'), ' for the user name.'),
      LISTS.map(({ key, title, hint }) => linesField(title, key, old?.[key] ?? [], hint)),
      !ownTenant() && !old?.tenant && field('Tenant', { name: 'tenant', placeholder: 'Any' },
        "Only this tenant's users get the role, and its token may change it. Once set, it stays."),
    ],
    async run(values) {
      const id = old?.name ?? newName(values);
      const lists = LISTS.map(({ key }) => [key, linesOf(values, key, old?.[key])]);
      const body = { ...Object.fromEntries(lists), tenant: textOf(values, 'tenant') };
      if (!old) await checkUnused(pathOf('roles', id), 'role');
      await change('PUT', pathOf('roles', id), { body });
      return old ? 'Saved the role.' : 'Added the role.';
    },
  };
}

/**
 * @param {Role} it
 * @param {AbortSignal} until
 */
function deleteButton(it, until) {
  const effect = it.users === 0 ? 'No user has it.'
    : `Its ${plural(it.users, 'user')} will at once lose what it grants, and what it denies.`;
  return action({
    label: 'Delete',
    kind: 'danger',
    question: { title: 'Delete this role?', subject: name(it.name), effect },
    async run() {
      await change('DELETE', pathOf('roles', it.name));
      if (!until.aborted) location.replace(link('roles'));
      return 'Deleted the role.';
    },
  });
}
