// Each bridge's link and queue.

import { change } from '../data/api.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, capitalized, count, duration, plural } from '../page/format.js';
import { link } from '../page/route.js';
import { action } from '../widgets/action.js';
import { dropsByCause } from '../widgets/drops.js';
import { icon } from '../widgets/icons.js';
import { badge, card, facts, heading, notice, tiles } from '../widgets/layout.js';
import { empty, loaded } from '../widgets/states.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').Bridge} Bridge */

/** @type {Record<Bridge['state'], import('../widgets/layout.js').Tone>} */
const TONES = {
  connected: 'good', stalled: 'bad', connecting: 'warn', standby: 'plain', removed: 'bad',
};

/** @type {import('../page/route.js').View} */
export function bridges(_, until) {
  /** @type {import('../data/poll.js').Poll<{ bridges: Bridge[] }>} */
  const found = watch('bridges', {}, until);
  return () => [
    heading('Bridges', 'Links to other brokers, and what waits to cross them'),
    loaded(found, ({ bridges: all }) => (all.length > 0 ? all.map(bridge) : h('section.card',
      empty('bridges', 'No bridges', 'A ', h('code', '[[bridges]]'),
        ' section in the config forwards topics to and from another broker.')))),
  ];
}

/** @param {Bridge} it */
function bridge(it) {
  const tone = TONES[it.state];
  return card([name(it.name), badge(tone, capitalized(it.state))],
    [
      Boolean(it.dead_letters)
        && h('a.button.small', { href: link('bridge', { name: it.name }) },
          'Open its dead letters'),
      h('a.button.small', { href: link('session', { id: it.session }) }, 'Open its queue'),
      it.state === 'removed' && deleteButton(it),
    ],
    it.url !== null && h('div.span',
      h('span.end', icon('nodes'), it.node ? name(it.node) : 'No node'),
      h('span.wire', { class: tone },
        h('span', `${it.state} for ${duration(it.state_seconds)}`),
        h('span', it.protocol_version && `MQTT ${it.protocol_version}`)),
      h('span.end', icon('bridges'), name(it.url))),
    it.problem && notice('warn', it.problem),
    it.adapted.length > 0 && facts([['Adapted to the upstream', it.adapted.join(', ')]]),
    tiles([
      { label: 'Queued', value: count(it.queued), note: bytes(it.queued_bytes) },
      { label: 'Oldest', value: duration(it.oldest_age_seconds), note: 'has waited this long' },
      {
        label: 'Dead letters',
        value: count(it.dead_letters),
        note: 'were not accepted',
        tone: Boolean(it.dead_letters) && 'bad',
      },
      { label: 'Sent', value: count(it.sent), note: `over ${plural(it.connects, 'link')}` },
      { label: 'Received', value: count(it.received), note: `${count(it.looped)} loops stopped` },
      {
        label: 'Dropped',
        value: count(it.dropped),
        note: 'in both directions',
        tone: it.dropped > 0 && 'warn',
      },
    ]),
    it.dropped > 0 && dropsByCause(it));
}

/** @param {Bridge} it */
function deleteButton(it) {
  return action({
    label: 'Delete',
    kind: 'small danger',
    question: {
      title: 'Delete this bridge?',
      subject: name(it.name),
      effect: 'Its queue and its dead letters are gone for good.',
    },
    async run() {
      const { queued } = await change('DELETE', `bridges/${encodeURIComponent(it.name)}`);
      return `Deleted the bridge, with ${plural(queued, 'queued message')}.`;
    },
  });
}
