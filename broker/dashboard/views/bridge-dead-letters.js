// The dead letters of one bridge.

import { pages } from '../data/pages.js';
import { link } from '../page/route.js';
import { deadLettersCard } from '../widgets/dead-letters.js';
import { backLink, heading } from '../widgets/layout.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').BridgeDeadLetter} BridgeDeadLetter */

/** @type {import('../page/route.js').View} */
export function bridgeDeadLetters(params, until) {
  const id = params.get('name') ?? '';
  const path = `bridges/${encodeURIComponent(id)}`;
  /** @type {import('../data/pages.js').Pages<{ messages: BridgeDeadLetter[] }>} */
  const deadLetters = pages(`${path}/dead-letters`, () => ({ limit: 20 }), until);

  return () => [
    backLink('Bridges', link('bridges')),
    heading(name(id), 'Messages that the upstream or this broker did not accept'),
    deadLettersCard({
      name: id,
      path,
      listed: deadLetters.page.data?.messages.length ?? 0,
      effect: 'Outgoing ones go to the end of its queue, and incoming ones are published here.',
      whyLeft: 'Its topics or the limits here still hold back',
    }, deadLetters, [
      { title: 'Direction', kind: 'extra', cell: (it) => it.direction },
      { title: 'Detail', kind: 'text extra', cell: (it) => name(it.detail) },
    ]),
  ];
}
