// The heading and tabs that the lists under Users share.

import { access, mayChange, ownTenant } from '../data/access.js';
import { h } from '../page/dom.js';
import { heading, notice, tabs } from '../widgets/layout.js';

/**
 * @param {'users' | 'roles' | 'bans' | 'import'} open
 * @param {import('../page/dom.js').Content} [actions]
 */
export function userTabs(open, actions) {
  const all = { users: 'Users', roles: 'Roles', bans: !ownTenant() && 'Bans' };
  return [
    heading('Users', 'Logins, their rights, and bans', actions),
    tabs('Users, roles and bans', { ...all, import: mayChange() && 'Import' }, open),
    open !== 'bans' && loginsOffNotice(),
  ];
}

export function loginsOffNotice() {
  return access.login?.about.stored_users === false && notice('warn',
    'Stored users cannot log in, because no listener takes them. ',
    ownTenant() ? 'The operator can set ' : 'To let them, set ', h('code', 'auth.users = true'),
    ' in the config.');
}
