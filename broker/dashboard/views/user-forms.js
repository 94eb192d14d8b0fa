// The forms that add a user, edit it, and give it a new password.

import { ownTenant } from '../data/access.js';
import { change, get, pathOf } from '../data/api.js';
import { h } from '../page/dom.js';
import {
  SECONDS, amountField, checkbox, choice, field, linesField, linesOf, numberOf, textOf,
} from '../widgets/form.js';
import { tag } from '../widgets/layout.js';
import { showSecret } from '../widgets/secret.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').User} User */
/** @typedef {import('../widgets/form.js').Form} Form */
/** @typedef {Pick<User, 'tenant' | 'roles' | 'client_id'>} Settings */
/** @typedef {{ roles: import('../data/schema.js').Role[], next: string | null }} Roles */

/** So many roles get a checkbox. The others can be typed. */
const OFFERED_ROLES = 200;

const PASSWORDS = {
  generate: 'Generate a long random one',
  own: 'Type one',
  hash: 'Give its hash',
};

/**
 * @param {string | null} tenant
 * @returns {Promise<Form>}
 */
export async function addUserForm(tenant) {
  const roles = await offeredRoles();
  return {
    title: 'Add a user',
    verb: 'Add',
    fields: (values) => [
      nameField(),
      passwordFields(values, { ...PASSWORDS, none: 'None: it logs in with a certificate' }),
      settingsFields({ tenant, roles: [], client_id: null }, roles),
    ],
    async run(values) {
      const body = { ...passwordOf(values), ...settingsOf(values) };
      const path = pathOf('users', newName(values));
      return announce(await change('PUT', path, { query: { new: true }, body }), 'Added the user.');
    },
  };
}

/**
 * @param {User} user
 * @returns {Promise<Form>}
 */
export async function editUserForm(user) {
  const roles = await offeredRoles();
  return {
    title: 'Edit the user',
    verb: 'Save',
    fields: () => [h('p.subject', name(user.name)), settingsFields(user, roles)],
    async run(values) {
      // What was left alone is not sent, so that it cannot undo another operator's change.
      const changed = Object.entries(settingsOf(values)).filter(([key, value]) => (
        JSON.stringify(value) !== JSON.stringify(Reflect.get(user, key))
      ));
      if (changed.length === 0) return 'Nothing was changed.';
      await change('PATCH', pathOf('users', user.name), { body: Object.fromEntries(changed) });
      return 'Saved the user.';
    },
  };
}

/**
 * @param {User} user
 * @returns {Form}
 */
export function rotateForm(user) {
  return {
    title: 'Rotate the password',
    verb: 'Rotate',
    fields: (values) => [
      h('p.subject', name(user.name)),
      passwordFields(values, PASSWORDS),
      amountField('Overlap', { name: 'overlap', units: SECONDS, empty: 'None' },
        'The current password counts for this long. Then the clients that used it are closed.'),
    ],
    async run(values) {
      const body = { ...passwordOf(values), overlap_seconds: numberOf(values, 'overlap') };
      const rotated = await change('PATCH', pathOf('users', user.name), { body });
      return announce(rotated, 'Changed the password.');
    },
  };
}

/** For a new user or role. */
export function nameField() {
  const own = ownTenant();
  return field('Name', { name: 'name', required: true },
    own && `It gets @${own} at its end, which is part of the name.`);
}

/**
 * A tenant's token can make only names that end in `@TENANT`.
 * @param {FormData} values
 */
export function newName(values) {
  const [typed, suffix] = [textOf(values, 'name') ?? '', ownTenant() ? `@${ownTenant()}` : ''];
  return typed.endsWith(suffix) ? typed : typed + suffix;
}

/** @returns {Promise<Roles>} */
function offeredRoles() {
  return get('roles', { query: { limit: OFFERED_ROLES } });
}

/**
 * @param {FormData} values
 * @param {Record<string, string>} ways
 */
function passwordFields(values, ways) {
  const way = values.get('way');
  const secret = { name: 'secret', required: true, autocomplete: 'new-password' };
  return [
    choice('Password', 'way', ways),
    way === 'own' && h('div.stack', { key: 'own' },
      field('New password', { ...secret, type: 'password' }),
      checkbox('Serve SCRAM-SHA-256 too, which is quicker to guess against', { name: 'scram' })),
    way === 'hash' && h('div', { key: 'hash' },
      field('Hash', secret, 'As a password file has it, after the colon.')),
  ];
}

/** @param {FormData} values */
function passwordOf(values) {
  const way = values.get('way');
  if (way === 'own') return { password: values.get('secret'), scram: values.has('scram') };
  if (way === 'hash') return { password_hash: textOf(values, 'secret') };
  return { generate_password: way === 'generate' };
}

/**
 * @param {Settings} user
 * @param {Roles} offered
 */
function settingsFields(user, offered) {
  const tenants = new Map(offered.roles.map((it) => [it.name, ownTenant() ? null : it.tenant]));
  const boxes = [...new Set([...user.roles, ...tenants.keys()])].map((role) => checkbox(
    [name(role), tenants.get(role) && tag(name(`${tenants.get(role)}`))],
    { name: 'roles', value: role, checked: user.roles.includes(role) }));
  return [
    h('fieldset.field', { key: 'roles' }, h('legend', 'Roles'),
      boxes.length > 0 && h('div.choices', boxes),
      h('small.faint', boxes.length === 0 && 'There are none yet. ',
        'A user without a role may do nothing.')),
    offered.next && linesField('Other roles', 'other_roles', [], 'One on each line.'),
    !ownTenant() && field('Tenant', { name: 'tenant', value: user.tenant, placeholder: 'None' }),
    field('Client id', { name: 'client_id', value: user.client_id, placeholder: 'Any' },
      'The only one that it may connect with.'),
  ];
}

/** @param {FormData} values */
function settingsOf(values) {
  return {
    roles: [...values.getAll('roles'), ...linesOf(values, 'other_roles')],
    tenant: ownTenant() ?? textOf(values, 'tenant'),
    client_id: values.get('client_id') || null,
  };
}

/**
 * @param {User & { generated_password?: string }} user
 * @param {string} report
 */
function announce({ name: owner, generated_password: password }, report) {
  if (password) showSecret('password', owner, password);
  return report;
}
