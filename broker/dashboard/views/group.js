// One work queue: its backlog, its members and its dead letters.

import { mayChange } from '../data/access.js';
import { change } from '../data/api.js';
import { pages } from '../data/pages.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, count, duration, plural } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { dropsCard } from '../widgets/drops.js';
import { backLink, card, heading, presence, tag, tiles } from '../widgets/layout.js';
import { MESSAGE_COLUMNS, sessionLink } from '../widgets/message.js';
import { empty, loaded } from '../widgets/states.js';
import { figure, pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { attendance } from './groups.js';

/** @typedef {import('../data/schema.js').Queue} Queue */
/** @typedef {import('../data/schema.js').DeadLetter} DeadLetter */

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
  const letters = pages(`${path}/dead-letters`, () => ({ limit: 10 }), until);

  return () => [
    backLink('Queues', link('groups')),
    heading(name(id),
      found.data && [attendance(found.data), dispatch(found.data)],
      Boolean(found.data?.depth) && purgeButton(path, id)),
    loaded(found, (it) => [
      figures(it),
      card('Dead letters', it.dead_letters > 0 && allLetterButtons(path, it),
        loaded(letters.page, ({ messages }) => deadLetters(path, messages)), pager(letters)),
      h('div.columns', card('Members', null, members(it)), dropsCard(it)),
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
 * @param {DeadLetter[]} letters
 */
function deadLetters(path, letters) {
  if (letters.length === 0) return empty('check', 'No dead letters');
  return table('Dead letters', [
    { title: 'Age', kind: 'extra', cell: (it) => duration(it.age_seconds) },
    ...MESSAGE_COLUMNS,
    { title: 'Reason', cell: (it) => tag(it.reason) },
    { title: 'Deliveries', kind: 'number extra', cell: (it) => figure(it.count) },
    mayChange() && {
      title: 'Actions',
      kind: 'buttons',
      cell: ({ id, topic }) => h('span.pair',
        action({ label: 'Send back', kind: 'small', run: () => sendBack(path, id) }),
        action({
          label: 'Discard',
          kind: 'small danger',
          question: {
            title: 'Discard this dead letter?',
            subject: name(topic),
            effect: 'It can then no longer be sent back.',
          },
          run: () => discard(path, id),
        })),
    },
  ], letters, (it) => it.id);
}

/**
 * @param {string} path
 * @param {Queue} queue
 */
function allLetterButtons(path, queue) {
  const subject = name(queue.group);
  return [
    action({
      label: 'Send all back',
      kind: 'small',
      question: {
        title: 'Send all dead letters back?',
        subject,
        effect: 'They go to the end of the backlog of this group, and to nobody else.',
      },
      run: () => sendBack(path),
    }),
    action({
      label: 'Discard all',
      kind: 'small danger',
      question: {
        title: 'Discard all dead letters?',
        subject,
        effect: 'They can then no longer be sent back.',
      },
      run: () => discard(path),
    }),
  ];
}

/**
 * @param {string} path
 * @param {number} [id] Without it, all.
 */
async function sendBack(path, id) {
  const { retried, left } = await change('POST', `${path}/dead-letters/retry`, { query: { id } });
  const rest = left ? ` No member subscribes to the other ${count(left)}.` : '';
  return `Sent ${plural(retried, 'dead letter')} back.${rest}`;
}

/**
 * @param {string} path
 * @param {number} [id] Without it, all.
 */
async function discard(path, id) {
  const { purged } = await change('DELETE', `${path}/dead-letters`, { query: { id } });
  return `Discarded ${plural(purged, 'dead letter')}.`;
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
