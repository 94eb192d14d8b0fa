// One user: its settings, its bans, what it may do, and what an operator can do about it.

import { ownTenant } from '../data/access.js';
import { change, find, pathOf } from '../data/api.js';
import { poll, watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { duration } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { formButton } from '../widgets/form.js';
import { backLink, badge, card, facts, heading } from '../widgets/layout.js';
import { linkTo } from '../widgets/links.js';
import { loaded } from '../widgets/states.js';
import { name, whole } from '../widgets/text.js';
import { banForm, banTable, qualified } from './bans.js';
import { rightsCard } from './rights.js';
import { editUserForm, rotateForm } from './user-forms.js';
import { loginsOffNotice } from './user-tabs.js';
import { standing } from './users.js';

/** @typedef {import('../data/schema.js').Ban} Ban */
/** @typedef {import('../data/schema.js').User} User */
/** @typedef {import('../data/poll.js').Poll<Ban[]>} Bans */

const BANS_EVERY_MS = 10_000;

/** @type {import('../page/route.js').View} */
export function user(params, until) {
  const id = params.get('name') ?? '';
  /** @type {import('../data/poll.js').Poll<User>} */
  const found = watch(pathOf('users', id), {}, until);
  const rights = rightsCard(id, until);
  /** @type {Bans | null} They are looked up once the user's tenant is known. */
  let bans = null;

  /** @param {AbortSignal} signal */
  async function findBans(signal) {
    const values = new Set([id, qualified(found.data?.tenant ?? null, id)]);
    const all = [...values].map((value) => find(pathOf('bans/user', value), { signal }));
    return (await Promise.all(all)).filter(Boolean);
  }

  return () => {
    const it = found.data;
    if (it && !ownTenant()) bans ??= poll(findBans, until, { everyMs: BANS_EVERY_MS });
    const banned = bans?.data ?? [];
    // The ACL file judges a user that is not stored, so it too has rights to check.
    const mayCheck = it || (found.failure?.status === 404 && !ownTenant());
    return [
      backLink('Users', link('users')),
      heading(name(id), it && (banned.length > 0 ? badge('bad', 'Banned') : standing(it)),
        it && actions(it, until)),
      loginsOffNotice(),
      banned.length > 0 && card('Bans', null, banTable(banned)),
      h('div.columns.browser',
        card('Settings', it && [
          formButton('Rotate password', () => rotateForm(it), 'small'),
          formButton('Edit', () => editUserForm(it), 'small'),
        ], loaded(found, settings)),
        mayCheck && rights(it?.client_id ?? id)),
    ];
  };
}

/** @param {User} it */
function settings(it) {
  /** @param {string} text */
  const faint = (text) => h('span.faint', text);
  // A tenant's token cannot open a role that the operator shares among the tenants.
  const roles = it.roles.map((role) => (ownTenant() ? name(role) : linkTo('role', role)));
  return facts([
    ['Name', whole(it.name)],
    ['Roles', roles.length > 0 ? h('div.names', roles) : faint('None, so it may do nothing')],
    !ownTenant() && ['Tenant', linkTo('tenant', it.tenant) || faint('None')],
    ['Client id', it.client_id === null ? faint('Any') : whole(it.client_id)],
    ['Password', it.scheme === null ? faint('None') : `Stored as a hash (${it.scheme})`],
    it.overlap_seconds !== null && ['Old password', h('div.actions',
      `Counts for another ${duration(it.overlap_seconds)}`, endOverlapButton(it))],
  ]);
}

/** @param {User} it */
function endOverlapButton(it) {
  return action({
    label: 'End overlap',
    kind: 'small',
    question: {
      title: 'End the overlap now?',
      subject: name(it.name),
      effect: 'The old password stops counting, and the clients that used it are closed.',
    },
    run: () => patch(it, { overlap_seconds: 0 }, 'Ended the overlap.'),
  });
}

/**
 * @param {User} it
 * @param {AbortSignal} until
 */
function actions(it, until) {
  const subject = name(it.name);
  return [
    it.disabled ? action({
      label: 'Enable',
      run: () => patch(it, { disabled: false }, 'Enabled the user.'),
    }) : action({
      label: 'Disable',
      question: {
        title: 'Disable this user?',
        subject,
        effect: 'Its connections are closed, and it cannot log in until it is enabled again.',
      },
      run: () => patch(it, { disabled: true }, 'Disabled the user.'),
    }),
    !ownTenant() && formButton('Ban', () => banForm(it)),
    action({
      label: 'Delete',
      kind: 'danger',
      question: {
        title: 'Delete this user?',
        subject,
        effect: 'Its connections are closed without their wills. Its sessions stay, and take no '
          + 'more messages.',
      },
      async run() {
        await change('DELETE', pathOf('users', it.name));
        if (!until.aborted) location.replace(link('users'));
        return 'Deleted the user.';
      },
    }),
  ];
}

/**
 * @param {User} it
 * @param {object} body
 * @param {string} report
 */
async function patch(it, body, report) {
  await change('PATCH', pathOf('users', it.name), { body });
  return report;
}
