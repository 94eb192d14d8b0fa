// One work queue: its backlog, its members and its dead letters.

import { mayChange } from '../data/access.js';
import { change } from '../data/api.js';
import { pages } from '../data/pages.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, count, duration, plural } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { deadLettersCard } from '../widgets/dead-letters.js';
import { dropsCard } from '../widgets/drops.js';
import { backLink, card, heading, notice, presence, tiles } from '../widgets/layout.js';
import { sessionLink } from '../widgets/message.js';
import { empty, loaded } from '../widgets/states.js';
import { figure, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { membersOnline } from './groups.js';

/** @typedef {import('../data/schema.js').Queue} Queue */
/** @typedef {import('../data/schema.js').DeadLetter & { count: number }} DeadLetter */

const DISPATCHES = new Map([
  ['spread', 'Spread over the members that have room'],
  ['sticky', 'Each topic stays with one member'],
  ['single', 'One member is active at a time'],
]);

/** @type {import('../page/route.js').View} */
export function group(params, until) {
  const id = params.get('name') ?? '';
  const path = `queues/${encodeURIComponent(id)}`;
  /** @type {import('../data/poll.js').Poll<Queue>} */
  const found = watch(path, {}, until);
  /** @type {import('../data/pages.js').Pages<{ messages: DeadLetter[] }>} */
  const deadLetters = pages(`${path}/dead-letters`, () => ({ limit: 10 }), until);

  return () => [
    backLink('Queues', link('groups')),
    heading(name(id),
      found.data && [membersOnline(found.data), dispatch(found.data)],
      Boolean(found.data?.depth) && purgeButton(path, id)),
    loaded(found, (it) => [
      it.blocked > 0 && notice('warn', `No member can take ${plural(it.blocked, 'job')}, `,
        'because of the ACL or its packet size. They wait for one that can.'),
      figures(it),
      deadLettersCard({
        name: it.group,
        path,
        listed: it.dead_letters,
        effect: 'They go to the end of the backlog of this group, and to nobody else.',
        whyLeft: 'No member subscribes to',
      }, deadLetters, [
        { title: 'Deliveries', kind: 'number extra', cell: (row) => figure(row.count) },
      ]),
      h('div.columns', card('Members', null, members(it)), dropsCard(it)),
      it.unused_filters.length > 0 && card('Filters without members', null, unused(path, it)),
    ]),
  ];
}

/** @param {Queue} it */
function dispatch(it) {
  if (it.dispatch === null) return 'Only its dead letters are left';
  return it.durable ? DISPATCHES.get(it.dispatch) : 'Its members are clean, so it has no backlog';
}

/** @param {Queue} it */
function figures(it) {
  return tiles([
    { label: 'Depth', value: count(it.depth), note: bytes(it.bytes) },
    { label: 'Oldest', value: duration(it.oldest_age_seconds), note: 'has waited this long' },
    { label: 'In flight', value: count(it.inflight), note: 'held by members' },
    { label: 'Redeliveries', value: count(it.redeliveries), note: 'came back unacknowledged' },
    {
      label: 'Dead letters',
      value: count(it.dead_letters),
      note: `of ${count(it.dead_lettered)} made`,
      tone: it.dead_letters > 0 && 'bad',
    },
  ]);
}

/** @param {Queue} queue */
function members({ members: all, member_list: listed }) {
  if (all === 0) return empty('sessions', 'No members');
  return [
    table('Members', [
      { title: 'Client', kind: 'text', cell: (it) => sessionLink(it.client_id) },
      { title: 'Filter', kind: 'text extra', cell: (it) => name(it.filter) },
      { title: 'State', cell: (it) => presence(it) },
      { title: 'In flight', kind: 'number', cell: (it) => figure(it.inflight) },
    ], listed, (it) => `${it.client_id}\0${it.filter}`),
    all > listed.length && h('p.pager', `And ${count(all - listed.length)} more`),
  ];
}

/**
 * @param {string} path
 * @param {Queue} queue
 */
function unused(path, queue) {
  return table('Filters without members', [
    { title: 'Filter', kind: 'text', cell: (filter) => name(filter) },
    mayChange() && {
      title: 'Actions',
      kind: 'buttons',
      cell: (filter) => action({
        label: 'Delete',
        kind: 'small danger',
        question: {
          title: 'Delete the backlog of this filter?',
          subject: name(filter),
          effect: 'It stops collecting, and what it holds is dropped for good.',
        },
        async run() {
          const { purged } = await change('DELETE', path, { query: { filter } });
          return `Deleted the backlog, with ${plural(purged, 'message')}.`;
        },
      }),
    },
  ], queue.unused_filters, (filter) => filter);
}

/**
 * @param {string} path
 * @param {string} id
 */
function purgeButton(path, id) {
  return action({
    label: 'Purge',
    kind: 'danger',
    question: {
      title: 'Purge this work queue?',
      subject: name(id),
      effect: 'Its backlog is dropped for good, except for the messages that are in flight.',
    },
    async run() {
      const { purged } = await change('DELETE', `${path}/messages`);
      return `Purged ${plural(purged, 'message')}.`;
    },
  });
}
