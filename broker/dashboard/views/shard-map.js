// Which node holds and leads which shard: a row for each node, and a column for each shard.

import { h } from '../page/dom.js';
import { bytes, plural } from '../page/format.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').Shard} Shard */
/** @typedef {import('../data/schema.js').Member} Member */

/** Each has a sign of its own, so that the map does not rest on colour. */
const ROLES = {
  leader: { label: 'Leader', sign: '●' },
  replica: { label: 'Replica', sign: '○' },
  behind: { label: 'Behind', sign: '◐' },
  copying: { label: 'Being copied', sign: '↓' },
  lost: { label: 'On a node that is down', sign: '×' },
};

/** Under load, a healthy replica is always a few entries short. */
const NOTABLE_LAG = 100;

/** @param {import('../data/schema.js').Cluster} cluster */
export function shardMap({ nodes, shards }) {
  return [
    h('div.scroll', { tabindex: 0 }, h('table.map', { 'aria-label': 'Shards by node' },
      h('thead', h('tr', h('td'), shards.map(({ shard, leader, waits_for: awaited }) => h('th', {
        scope: 'col',
        class: leader === null && 'bad',
        title: leader === null ? ['No leader', ...awaited].join(', waits for ') : null,
      }, shard)))),
      h('tbody', nodes.map((node) => h('tr', { key: node.name },
        h('th', { scope: 'row' }, name(node.name)),
        shards.map((shard) => h('td', cell(shard, node)))))))),
    h('ul.key', Object.entries(ROLES).map(([role, { label, sign }]) => (
      h('li', h('span.shard', { class: role, 'aria-hidden': true }, sign), label)
    ))),
  ];
}

/**
 * @param {Shard} shard
 * @param {Member} node
 */
function cell({ shard, leader, copies, copied_bytes: copied }, node) {
  const replica = copies.find((it) => it.node === node.name);
  if (!replica) return h('span.shard');
  const role = !node.up ? 'lost'
    : leader === node.name ? 'leader'
    : !replica.voter ? 'copying'
    : (replica.lag ?? 0) >= NOTABLE_LAG ? 'behind'
    : 'replica';
  const title = [
    `Shard ${shard}: ${ROLES[role].label}`,
    replica.lag && `lacks ${plural(replica.lag, 'log entry', 'log entries')}`,
    role === 'copying' && copied && `${bytes(copied)} so far`,
  ].filter(Boolean).join(', ');
  return h('span.shard', { class: role, role: 'img', title }, ROLES[role].sign);
}
