// Asks whether a user may use a topic, and shows which rule decides.

import { ownTenant } from '../data/access.js';
import { get } from '../data/api.js';
import { poll } from '../data/poll.js';
import { h } from '../page/dom.js';
import { capitalized } from '../page/format.js';
import { choice, field, numberOf } from '../widgets/form.js';
import { badge, card, facts, notice } from '../widgets/layout.js';
import { linkTo } from '../widgets/links.js';
import { name, whole } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').Decision} Decision */

/**
 * The answer is kept fresh, so it follows a change to the user or its roles.
 * @param {string} user
 * @param {AbortSignal} until
 */
export function rightsCard(user, until) {
  /** @type {{ action: string, topic: string } & import('../page/route.js').Query | null} */
  let asked = null;
  /** @type {import('../data/poll.js').Poll<Decision | null>} */
  const answer = poll(async (signal) => asked && get('rights', { query: asked, signal }), until);

  /** @param {SubmitEvent & { target: HTMLFormElement }} event */
  function onsubmit(event) {
    event.preventDefault();
    const values = new FormData(event.target);
    asked = {
      user,
      action: `${values.get('action')}`,
      topic: `${values.get('topic')}`,
      client_id: `${values.get('client_id')}` || null,
      listener: numberOf(values, 'listener'),
    };
    answer.data = null;
    answer.refresh();
  }

  /** @param {string} clientId What `%c` stands for, unless another is given. */
  return (clientId) => card('Check a right', null,
    h('form.body.stack', { onsubmit },
      h('div.fields',
        choice('May it', 'action', { publish: 'Publish to', subscribe: 'Subscribe to' }),
        field('Topic', { name: 'topic', class: 'mono', required: true })),
      h('div.fields',
        field('With the client id', { name: 'client_id', placeholder: clientId }),
        !ownTenant() && field('On listener (from 0)',
          { name: 'listener', type: 'number', min: 0, placeholder: 'Its first' })),
      h('button', 'Check')),
    answer.failure && asked && notice('bad', answer.failure.message),
    h('div', { role: 'status' }, answer.data && asked && decision(answer.data, asked)));
}

/**
 * @param {Decision} it
 * @param {{ action: string, topic: string }} asked
 */
function decision({ allowed, reason, role, rule }, { action, topic }) {
  return facts([
    [capitalized(action), h('span.pair',
      allowed ? badge('good', 'Allowed') : badge('bad', 'Denied'), name(topic))],
    ['Why', whole(`${capitalized(reason)}.`)],
    ['Role', role !== null && (ownTenant() ? name(role) : linkTo('role', role))],
    ['Rule', rule !== null && h('code', whole(rule))],
  ]);
}
