// The bans that are in force, and the form that adds one.

import { mayChange } from '../data/access.js';
import { change, pathOf } from '../data/api.js';
import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { duration } from '../page/format.js';
import { action } from '../widgets/action.js';
import { dialog } from '../widgets/dialog.js';
import {
  SECONDS, amountField, choice, field, formButton, numberOf, textOf,
} from '../widgets/form.js';
import { facts, tag } from '../widgets/layout.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name, whole } from '../widgets/text.js';
import { userTabs } from './user-tabs.js';

/** @typedef {import('../data/schema.js').Ban} Ban */

/** @type {Record<string, string>} */
const KINDS = {
  user: 'User',
  client_id: 'Client id',
  address: 'Address',
  token_id: 'Token id',
  certificate: 'Certificate',
};

/** @type {Record<string, string>} */
const HINTS = {
  user: 'Its name, whichever way it logs in.',
  address: 'An IP address, or a range such as 10.0.0.0/8.',
  token_id: 'The jti claim of a JSON Web Token.',
  certificate: 'Its SHA-256 fingerprint.',
};

/** @type {import('../page/route.js').View} */
export function bans(_, until) {
  /** @type {import('../data/pages.js').Pages<{ bans: Ban[] }>} */
  const list = pages('bans', () => ({}), until);
  return () => [
    userTabs('bans', formButton('Add ban', () => banForm(null), 'primary')),
    h('section.card',
      loaded(list.page, ({ bans: all }) => (
        all.length > 0 ? banTable(all) : empty('check', 'Nobody is banned')
      )),
      pager(list)),
  ];
}

/** @param {Ban[]} all */
export function banTable(all) {
  return table('Bans', [
    { title: 'Kind', cell: (it) => tag(KINDS[it.kind]) },
    {
      title: 'Banned',
      kind: 'text',
      cell: (it) => h('button.link', { onclick: () => inspect(it) }, name(it.value)),
    },
    { title: 'Reason', kind: 'text extra', cell: (it) => it.reason && name(it.reason) },
    { title: 'Time left', kind: 'number', cell: timeLeft },
    mayChange() && { title: 'Actions', kind: 'buttons', cell: liftButton },
  ], all, (it) => `${it.kind}/${it.value}`);
}

/**
 * @param {import('../data/schema.js').User | null} user Without one, the form asks whom to ban.
 * @returns {import('../widgets/form.js').Form}
 */
export function banForm(user) {
  return {
    title: user ? 'Ban the user' : 'Add a ban',
    verb: 'Ban',
    fields: (values) => [
      user ? h('p.subject', name(user.name)) : targetFields(textOf(values, 'kind') ?? 'user'),
      amountField('Duration', { name: 'seconds', units: SECONDS, empty: 'For good' }),
      field('Reason', { name: 'reason' }, 'For operators. The client is not told.'),
      h('p', 'The connections that it concerns are closed at once, without their wills.'),
    ],
    async run(values) {
      const value = user ? qualified(user.tenant, user.name)
        : qualified(textOf(values, 'tenant'), textOf(values, 'value') ?? '');
      const body = { seconds: numberOf(values, 'seconds'), reason: textOf(values, 'reason') };
      await change('PUT', pathOf(`bans/${values.get('kind') ?? 'user'}`, value), { body });
      return 'Added the ban.';
    },
  };
}

/**
 * A user name or a client id, as it is written outside its tenant.
 * @param {string | null} tenant
 * @param {string} local
 */
export function qualified(tenant, local) {
  return tenant === null ? local : `$tenant/${tenant}/${local}`;
}

/** @param {string} kind */
function targetFields(kind) {
  return [
    choice('Kind', 'kind', KINDS),
    field(KINDS[kind], { name: 'value', required: true }, HINTS[kind]),
    ['user', 'client_id'].includes(kind)
      && field('Only in the tenant', { name: 'tenant', placeholder: 'Everywhere' }),
  ];
}

/** @param {Ban} ban */
function timeLeft({ expires_in_seconds: left }) {
  return left === null ? 'For good' : duration(left);
}

/** @param {Ban} ban */
function inspect(ban) {
  dialog('Ban', () => h('div.body', facts([
    [KINDS[ban.kind], whole(ban.value)],
    ['Time left', timeLeft(ban)],
    ['Reason', ban.reason && whole(ban.reason)],
  ])));
}

/** @param {Ban} ban */
function liftButton({ kind, value }) {
  return action({
    label: 'Lift',
    kind: 'small',
    question: {
      title: 'Lift this ban?',
      subject: name(value),
      effect: 'The clients that it keeps out may connect again.',
    },
    run: () => change('DELETE', pathOf(`bans/${kind}`, value)).then(() => 'Lifted the ban.'),
  });
}
