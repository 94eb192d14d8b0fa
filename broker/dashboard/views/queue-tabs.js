// The heading and tabs that the lists under Queues share.

import { ownTenant } from '../data/access.js';
import { heading, tabs } from '../widgets/layout.js';

/** @param {'groups' | 'delayed' | 'streams'} open */
export function queueTabs(open) {
  const all = { groups: 'Work queues', delayed: 'Delayed', streams: !ownTenant() && 'Streams' };
  return [
    heading('Queues', 'Work that is shared, delayed or kept for replay'),
    tabs('Kinds of queues', all, open),
  ];
}
