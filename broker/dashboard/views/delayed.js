// The messages that wait for their time, the next first.

import { mayChange } from '../data/access.js';
import { change } from '../data/api.js';
import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { duration, plural } from '../page/format.js';
import { action } from '../widgets/action.js';
import { card } from '../widgets/layout.js';
import { MESSAGE_COLUMNS } from '../widgets/message.js';
import { empty, loaded } from '../widgets/states.js';
import { pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';
import { queueTabs } from './queue-tabs.js';

/** @typedef {import('../data/schema.js').DelayedMessage} DelayedMessage */

/** @type {import('../page/route.js').View} */
export function delayed(_, until) {
  /** @type {import('../data/pages.js').Pages<{ pending: number, messages: DelayedMessage[] }>} */
  const list = pages('delayed', () => ({}), until);
  return () => [
    queueTabs('delayed'),
    card('Soonest first',
      list.page.data && h('span.faint', `${plural(list.page.data.pending, 'message')} waiting`),
      loaded(list.page, ({ messages }) => rows(messages)), pager(list)),
  ];
}

/** @param {DelayedMessage[]} messages */
function rows(messages) {
  if (messages.length === 0) {
    return empty('clock', 'No delayed messages', 'A message to ',
      h('code', '$delayed/SECONDS/TOPIC'), ' waits here until its time.');
  }
  return table('Delayed messages', [
    { title: 'Due in', cell: (it) => duration(it.due_in_seconds) },
    ...MESSAGE_COLUMNS,
    { title: 'QoS', kind: 'number extra', cell: (it) => it.qos },
    mayChange() && { title: 'Actions', kind: 'buttons', cell: discardButton },
  ], messages, (it) => it.id);
}

/** @param {DelayedMessage} message */
function discardButton({ id, topic }) {
  return action({
    label: 'Discard',
    kind: 'small danger',
    question: {
      title: 'Discard this delayed message?',
      subject: name(topic),
      effect: 'It will never be published.',
    },
    async run() {
      await change('DELETE', `delayed/${encodeURIComponent(id)}`);
      return 'Discarded the delayed message.';
    },
  });
}
