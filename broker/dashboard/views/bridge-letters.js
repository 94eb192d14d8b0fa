// The messages that one bridge has set aside.

import { pages } from '../data/pages.js';
import { link } from '../page/route.js';
import { deadLettersCard } from '../widgets/dead-letters.js';
import { backLink, heading } from '../widgets/layout.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').BridgeLetter} BridgeLetter */

/** @type {import('../page/route.js').View} */
export function bridgeLetters(params, until) {
  const id = params.get('name') ?? '';
  const path = `bridges/${encodeURIComponent(id)}`;
  /** @type {import('../data/pages.js').Pages<{ messages: BridgeLetter[] }>} */
  const letters = pages(`${path}/dead-letters`, () => ({ limit: 20 }), until);

  return () => [
    backLink('Bridges', link('bridges')),
    heading(name(id), 'What this bridge has set aside, since one of its sides did not take it'),
    deadLettersCard({
      name: id,
      path,
      listed: letters.page.data?.messages.length ?? 0,
      effect: 'Outgoing ones go to the end of its queue, and incoming ones are published here.',
      whyLeft: 'Its topics or the limits here still hold back',
    }, letters, [
      { title: 'Direction', kind: 'extra', cell: (it) => it.direction },
      { title: 'Detail', kind: 'text extra', cell: (it) => name(it.detail) },
    ]),
  ];
}
