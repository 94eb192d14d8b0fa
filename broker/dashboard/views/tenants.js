// The tenants, as the operator sees them: their list, and each with its quotas and its token.

import { change, pathOf } from '../data/api.js';
import { pages } from '../data/pages.js';
import { startTenantMonitor } from '../data/tenant-monitor.js';
import { h } from '../page/dom.js';
import { bytes, plural } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { formButton } from '../widgets/form.js';
import { backLink, badge, card, heading, tag } from '../widgets/layout.js';
import { linkTo } from '../widgets/links.js';
import { showSecret } from '../widgets/secret.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { qualified } from './bans.js';
import { QUOTAS, quotasForm, usageCell, usageCharts, usageTiles } from './quotas.js';

/** @typedef {import('../data/schema.js').Tenant} Tenant */

/** @type {import('../page/route.js').View} */
export function tenants(_, until) {
  /** @type {import('../data/pages.js').Pages<{ tenants: Tenant[] }>} */
  const list = pages('tenants', () => ({}), until);
  return () => [
    heading('Tenants', 'What each uses, against its quotas',
      formButton('Add tenant', () => quotasForm(null), 'primary')),
    h('section.card', loaded(list.page, ({ tenants: all }) => rows(all)), pager(list)),
  ];
}

/** @type {import('../page/route.js').View} */
export function tenant(params, until) {
  const id = params.get('name') ?? '';
  const monitor = startTenantMonitor(id, until);
  const charts = usageCharts(monitor);
  return () => {
    const it = monitor.tenant.data;
    return [
      backLink('Tenants', link('tenants')),
      heading(name(id), it && shortcuts(id),
        it && [formButton('Edit quotas', () => quotasForm(it)), deleteButton(it, until)]),
      loaded(monitor.tenant, (shown) => [usageTiles(shown), tokenCard(shown), charts()]),
    ];
  };
}

/** @param {Tenant[]} all */
function rows(all) {
  if (all.length === 0) {
    return empty('tenants', 'No tenants', 'A tenant has topics and client ids of its own. ',
      'It shows here once it has quotas, a user, a connection or stored data.');
  }
  return table('Tenants', [
    {
      title: 'Name',
      kind: 'text',
      cell: (it) => h('span.pair', linkTo('tenant', it.name), it.has_token && tag('token')),
    },
    column(QUOTAS.connections, 'number'),
    column(QUOTAS.sessions, 'number extra'),
    column(QUOTAS.stored, 'number'),
    column(QUOTAS.users, 'number extra'),
  ], all, (it) => it.name);
}

/**
 * @param {import('./quotas.js').Quota} quota
 * @param {string} kind
 * @returns {import('../widgets/table.js').Column<Tenant>}
 */
function column(quota, kind) {
  return { title: quota.label, kind, cell: (it) => usageCell(quota, it) };
}

/** @param {string} id */
function shortcuts(id) {
  return Object.entries({
    Users: link('users', { tenant: id }),
    Sessions: link('sessions', { search: qualified(id, '') }),
    Topics: link('topics', { filter: qualified(id, '#') }),
    'Audit trail': link('audit', { tenant: id }),
  }).map(([label, href]) => h('a', { href }, label));
}

/** @param {Tenant} it */
function tokenCard(it) {
  const [path, subject] = [`${pathOf('tenants', it.name)}/token`, name(it.name)];
  const effect = 'The current token stops working at once, and whoever uses it is signed out.';
  const buttons = [
    action({
      label: it.has_token ? 'Replace token' : 'Make token',
      kind: 'small',
      question: it.has_token ? { title: 'Replace this token?', subject, effect } : undefined,
      async run() {
        showSecret('token', it.name, (await change('POST', path)).token);
        return 'Made a new token.';
      },
    }),
    it.has_token && action({
      label: 'Revoke token',
      kind: 'small danger',
      question: { title: 'Revoke this token?', subject, effect },
      run: () => change('DELETE', path).then(() => 'Revoked the token.'),
    }),
  ];
  return card(['Admin token', it.has_token ? badge('good', 'In force') : badge('plain', 'None')],
    buttons, h('p.body.faint', 'With it, the tenant manages its own users, roles, sessions and ',
      'topics, here and by the API. It sees nothing of the others.'));
}

/**
 * @param {Tenant} it
 * @param {AbortSignal} until
 */
function deleteButton({ name: id, usage }, until) {
  const data = `${plural(usage.sessions, 'session')} and ${bytes(usage.stored_bytes)} of messages`;
  return action({
    label: 'Delete',
    kind: 'danger',
    question: {
      title: 'Delete this tenant?',
      subject: name(id),
      effect: [
        `Its stored data goes too, for good: ${data}. So do its roles, quotas and token.`,
        ' Its connections are closed.',
        usage.users > 0 && ` First delete or move its ${plural(usage.users, 'user')}.`,
      ],
    },
    async run() {
      await change('DELETE', pathOf('tenants', id));
      if (!until.aborted) location.replace(link('tenants'));
      return 'Deleted the tenant.';
    },
  });
}
