// The audit trail: who has changed what, the newest first.

import { ownTenant } from '../data/access.js';
import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { moment } from '../page/format.js';
import { remember } from '../page/route.js';
import { dialog } from '../widgets/dialog.js';
import { facts, heading } from '../widgets/layout.js';
import { searchField } from '../widgets/search.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name, whole } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').AuditEntry} AuditEntry */

/** @type {import('../page/route.js').View} */
export function audit(params, until) {
  let tenant = params.get('tenant');
  /** @type {import('../data/pages.js').Pages<{ entries: AuditEntry[] }>} */
  const list = pages('audit', () => ({ tenant }), until);
  const search = !ownTenant() && searchField('Tenant', tenant, (text) => {
    if (until.aborted) return;
    tenant = text;
    remember({ tenant });
    list.restart();
  });
  return () => [
    heading('Audit', 'Who has changed what, the newest first', search),
    h('section.card', loaded(list.page, ({ entries }) => rows(entries)), pager(list)),
  ];
}

/** @param {AuditEntry[]} entries */
function rows(entries) {
  if (entries.length === 0) return empty('audit', 'No changes are recorded');
  return table('Audit trail', [
    { title: 'Time', kind: 'faint', cell: (it) => moment(Date.parse(it.time)) },
    { title: 'Who', kind: 'extra', cell: (it) => name(who(it)) },
    {
      title: 'Action',
      cell: (it) => h('button.link', { onclick: () => inspect(it) }, name(it.action)),
    },
    { title: 'Target', kind: 'text', cell: (it) => it.target && name(it.target) },
    { title: 'Detail', kind: 'text extra', cell: (it) => it.detail && name(it.detail) },
  ], entries, (it) => it.number);
}

/**
 * The token comes first, because the caller may give any name.
 * @param {AuditEntry} entry
 */
function who({ who: token, actor }) {
  return actor ? `${token} (${actor})` : token;
}

/** @param {AuditEntry} it */
function inspect(it) {
  /** @type {[string, string | null][]} */
  const all = [
    ['Time', it.time],
    ['Token', it.who],
    ['Gave the name', it.actor],
    ['Address', it.address],
    ['Node', it.node],
    ['Tenant', it.tenant],
    ['Action', it.action],
    ['Target', it.target],
    ['Detail', it.detail],
  ];
  dialog(`Change ${it.number}`, () => (
    h('div.body', facts(all.map(([label, text]) => [label, text && whole(text)])))
  ));
}
