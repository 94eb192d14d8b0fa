// The dead letters of a group or a bridge, with the buttons that send them again or discard them.

import { mayChange } from '../data/access.js';
import { change } from '../data/api.js';
import { h } from '../page/dom.js';
import { count, duration, plural } from '../page/format.js';
import { action } from './action.js';
import { card, tag } from './layout.js';
import { MESSAGE_COLUMNS } from './message.js';
import { empty, loaded } from './states.js';
import { pager, table } from './table.js';
import { name } from './text.js';

/** @typedef {import('../data/schema.js').DeadLetter} DeadLetter */

/**
 * @typedef {object} Owner
 * @property {string} name
 * @property {string} path Where the API has it.
 * @property {number} listed How many dead letters it has.
 * @property {string} effect What sending them back does.
 * @property {string} whyLeft The start of a sentence that ends with "the other 3".
 */

/**
 * @template {DeadLetter} T
 * @param {Owner} owner
 * @param {import('../data/pages.js').Pages<{ messages: T[] }>} deadLetters
 * @param {import('./table.js').Column<T>[]} columns Those that follow the reason.
 */
export function deadLettersCard(owner, deadLetters, columns) {
  return card('Dead letters', owner.listed > 0 && buttonsForAll(owner),
    loaded(deadLetters.page, ({ messages }) => list(owner, messages, columns)), pager(deadLetters));
}

/**
 * @template {DeadLetter} T
 * @param {Owner} owner
 * @param {T[]} deadLetters
 * @param {import('./table.js').Column<T>[]} columns
 */
function list(owner, deadLetters, columns) {
  if (deadLetters.length === 0) return empty('check', 'No dead letters');
  return table('Dead letters', [
    { title: 'Age', kind: 'extra', cell: (it) => duration(it.age_seconds) },
    ...MESSAGE_COLUMNS,
    { title: 'Reason', cell: (it) => tag(it.reason) },
    ...columns,
    mayChange() && {
      title: 'Actions',
      kind: 'buttons',
      cell: ({ id, topic }) => h('span.pair',
        action({ label: 'Send back', kind: 'small', run: () => sendBack(owner, id) }),
        action({
          label: 'Discard',
          kind: 'small danger',
          question: {
            title: 'Discard this dead letter?',
            subject: name(topic),
            effect: 'It can then no longer be sent back.',
          },
          run: () => discard(owner, id),
        })),
    },
  ], deadLetters, (it) => it.id);
}

/** @param {Owner} owner */
function buttonsForAll(owner) {
  const subject = name(owner.name);
  return [
    action({
      label: 'Send all back',
      kind: 'small',
      question: { title: 'Send all dead letters back?', subject, effect: owner.effect },
      run: () => sendBack(owner),
    }),
    action({
      label: 'Discard all',
      kind: 'small danger',
      question: {
        title: 'Discard all dead letters?',
        subject,
        effect: 'They can then no longer be sent back.',
      },
      run: () => discard(owner),
    }),
  ];
}

/**
 * @param {Owner} owner
 * @param {number} [id] Without it, all.
 */
async function sendBack({ path, whyLeft }, id) {
  const { retried, expired, left } =
    await change('POST', `${path}/dead-letters/retry`, { query: { id } });
  const rest = left ? ` ${whyLeft} the other ${count(left)}.` : '';
  const dropped = expired ? ` ${count(expired)} had expired.` : '';
  return `Sent ${plural(retried, 'dead letter')} back.${dropped}${rest}`;
}

/**
 * @param {Owner} owner
 * @param {number} [id] Without it, all.
 */
async function discard({ path }, id) {
  const { purged } = await change('DELETE', `${path}/dead-letters`, { query: { id } });
  return `Discarded ${plural(purged, 'dead letter')}.`;
}
