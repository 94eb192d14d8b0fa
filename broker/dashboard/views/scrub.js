// What each node's last scrub has found, and the button that begins the next.

import { change } from '../data/api.js';
import { duration, plural } from '../page/format.js';
import { action } from '../widgets/action.js';
import { badge, card, facts } from '../widgets/layout.js';
import { name } from '../widgets/text.js';

/** @param {import('../data/schema.js').Scrubs} scrubs */
export function scrubCard({ nodes }) {
  const button = action({
    label: 'Scrub now',
    kind: 'small',
    run: () => change('POST', 'scrub').then(() => 'Every node is checking what it stores.'),
  });
  return card('Stored data', button, facts(nodes.map((it) => [it.node, outcome(it)])));
}

/** @param {import('../data/schema.js').NodeScrub} scrub */
function outcome({ running, ended_seconds_ago: ago, damage, failure, differing_shards: differ }) {
  if (damage) return [badge('bad', 'Damaged'), ' ', name(damage)];
  if (running) return badge('info', 'Being checked');
  if (failure) return [badge('warn', 'Not checked'), ' ', name(failure)];
  if (differ > 0) return badge('bad', `Replicas differ in ${plural(differ, 'shard')}`);
  if (ago === null) return 'Not checked since the start';
  return [badge('good', 'Sound'), ` ${duration(ago)} ago`];
}
