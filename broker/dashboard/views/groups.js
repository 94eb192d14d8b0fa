// The work queues: the groups of shared subscriptions.

import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { count, duration } from '../page/format.js';
import { link } from '../page/route.js';
import { badge, tag } from '../widgets/layout.js';
import { empty, loaded } from '../widgets/states.js';
import { figure, gauge, pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { queueTabs } from './queue-tabs.js';

/** @typedef {import('../data/schema.js').Queue} Queue */

/** @type {import('../page/route.js').View} */
export function groups(_, until) {
  /** @type {import('../data/pages.js').Pages<{ queues: Queue[] }>} */
  const list = pages('queues', () => ({}), until);
  return () => [
    queueTabs('groups'),
    h('section.card', loaded(list.page, ({ queues }) => rows(queues)), pager(list)),
  ];
}

/** @param {Queue} queue */
export function membersOnline({ connected, members, depth }) {
  const tone = connected > 0 ? 'good' : depth > 0 ? 'warn' : 'plain';
  return badge(tone, `${count(connected)} of ${count(members)} online`);
}

/** @param {Queue[]} queues */
function rows(queues) {
  if (queues.length === 0) {
    return empty('queues', 'No work queues', 'Clients that subscribe to ',
      h('code', '$share/GROUP/FILTER'), ' form one, and share its messages.');
  }
  const most = Math.max(...queues.map((it) => it.depth));
  return table('Work queues', [
    {
      title: 'Group',
      kind: 'text',
      cell: (it) => h('span.pair',
        h('a', { href: link('group', { name: it.group }) }, name(it.group)),
        it.dispatch && tag(it.durable ? it.dispatch : 'not stored')),
    },
    { title: 'Members', kind: 'extra', cell: membersOnline },
    { title: 'Depth', kind: 'number', cell: (it) => gauge(it.depth, most) },
    { title: 'In flight', kind: 'number extra', cell: (it) => figure(it.inflight) },
    {
      title: 'Oldest',
      kind: 'number',
      cell: (it) => it.oldest_age_seconds !== null && duration(it.oldest_age_seconds),
    },
    { title: 'Redeliveries', kind: 'number extra', cell: (it) => figure(it.redeliveries) },
    { title: 'Dead letters', kind: 'number', cell: (it) => figure(it.dead_letters, 'bad') },
  ], queues, (it) => it.group);
}
