// The heading and tabs that the three lists under Queues share.

import { h } from '../page/dom.js';
import { link } from '../page/route.js';
import { heading } from '../widgets/layout.js';

const TABS = { groups: 'Work queues', delayed: 'Delayed', streams: 'Streams' };

/** @param {keyof typeof TABS} open */
export function queueTabs(open) {
  const tabs = Object.entries(TABS).map(([route, label]) => (
    h('a', { href: link(route), 'aria-current': route === open ? 'page' : null }, label)
  ));
  return [
    heading('Queues', 'Work that is shared, delayed or kept for replay'),
    h('nav.tabs', { 'aria-label': 'Kinds of queues' }, tabs),
  ];
}
