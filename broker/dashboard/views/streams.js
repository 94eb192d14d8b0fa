// What is kept for replay, and how far behind its readers are.

import { change } from '../data/api.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, count, duration, plural } from '../page/format.js';
import { action } from '../widgets/action.js';
import { badge, card, presence, tag, tiles } from '../widgets/layout.js';
import { sessionLink } from '../widgets/message.js';
import { empty, loaded } from '../widgets/states.js';
import { gauge, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { queueTabs } from './queue-tabs.js';

/** @typedef {import('../data/schema.js').Stream} Stream */

/** @type {import('../page/route.js').View} */
export function streams(_, until) {
  /** @type {import('../data/poll.js').Poll<{ streams: Stream[] }>} */
  const found = watch('streams', {}, until);
  return () => [
    queueTabs('streams'),
    loaded(found, ({ streams: all }) => (all.length > 0 ? all.map(stream) : h('section.card',
      empty('queues', 'No streams', 'A ', h('code', '[[streams]]'),
        ' section in the config keeps what matches its filter, for subscribers to ',
        h('code', '$replay/FROM/FILTER'), '.')))),
  ];
}

/** @param {Stream} it */
function stream(it) {
  const { max_bytes: maxBytes, max_age_seconds: maxAge, reader_list: readers } = it;
  const filter = it.filter === null ? badge('warn', 'No longer configured') : tag(name(it.filter));
  return card([name(it.name), filter], it.depth > 0 && purgeButton(it.name),
    tiles([
      { label: 'Messages', value: count(it.depth), note: 'kept' },
      {
        label: 'Size',
        value: bytes(it.bytes),
        note: maxBytes ? `of at most ${bytes(maxBytes)}` : 'no limit',
      },
      {
        label: 'Oldest',
        value: duration(it.oldest_age_seconds),
        note: maxAge ? `of at most ${duration(maxAge)}` : 'no limit',
      },
      { label: 'Readers', value: count(it.readers), note: 'online or not' },
      {
        label: 'Skipped',
        value: count(it.skipped),
        note: 'gone before they were read',
        tone: it.skipped > 0 && 'warn',
      },
    ]),
    readers.length > 0 && table('Readers', [
      { title: 'Reader', kind: 'text', cell: (reader) => sessionLink(reader.client_id) },
      { title: 'State', cell: (reader) => presence(reader) },
      { title: 'Lag', kind: 'number', cell: (reader) => gauge(reader.lag, it.depth) },
    ], readers),
    it.readers > readers.length && h('p.pager', `And ${count(it.readers - readers.length)} more`));
}

/** @param {string} id */
function purgeButton(id) {
  return action({
    label: 'Purge',
    kind: 'small danger',
    question: {
      title: 'Purge this stream?',
      subject: name(id),
      effect: 'What it holds is gone for good. Readers that are behind are told of the gap.',
    },
    async run() {
      const { purged } = await change('DELETE', `streams/${encodeURIComponent(id)}/messages`);
      return `Purged ${plural(purged, 'message')}.`;
    },
  });
}
