// The nodes, and in a cluster the map of their shards.

import { change } from '../data/api.js';
import { watch } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, capitalized, compact, count, duration, latency, plural } from '../page/format.js';
import { action } from '../widgets/action.js';
import { badge, bar, card, facts, heading, tiles } from '../widgets/layout.js';
import { empty, loaded } from '../widgets/states.js';
import { name } from '../widgets/text.js';
import { scrubCard } from './scrub.js';
import { shardMap } from './shard-map.js';

/** @typedef {import('../data/monitor.js').Monitor} Monitor */
/** @typedef {import('../data/schema.js').Cluster} Cluster */
/** @typedef {import('../data/schema.js').Member} Member */
/** @typedef {import('../data/schema.js').Scrubs} Scrubs */

/** @type {Record<string, import('../widgets/layout.js').Tone | undefined>} */
const TONES = { serving: 'good', joining: 'info', draining: 'warn', down: 'bad', replaced: 'bad' };

/** @type {Record<string, string | undefined>} */
const SICK_DISKS = { slow: 'Slow', low: 'Low on space', failing: 'Hangs or fails' };

/**
 * @param {Monitor} monitor
 * @param {import('../data/schema.js').About} about
 * @returns {import('../page/route.js').View}
 */
export function nodes(monitor, about) {
  return (_, until) => {
    /** @type {import('../data/poll.js').Poll<Cluster> | null} */
    const cluster = about.clustered ? watch('cluster', {}, until) : null;
    /** @type {import('../data/poll.js').Poll<Scrubs>} */
    const scrubs = watch('scrub', {}, until);
    const id = () => cluster?.data?.cluster;
    return () => [
      heading('Nodes', id() ? `Cluster ${id()}` : 'Where the broker runs', reloadButton()),
      cluster ? loaded(cluster, (it) => clustered(it, monitor)) : alone(about.node, monitor),
      scrubs.data && scrubCard(scrubs.data),
    ];
  };
}

/**
 * @param {string} node
 * @param {Monitor} monitor
 */
function alone(node, monitor) {
  return loaded(monitor.stats, ({ nodes: [own] }) => h('div.columns',
    card([name(node), own?.problem ? badge('bad', 'Not ready') : badge('good', 'Serving')], null,
      nodeFacts(node, monitor)),
    h('section.card', empty('nodes', 'This node runs alone', 'With a ', h('code', '[cluster]'),
      ' section in the config, several nodes replicate each shard, and their map shows here.',
    ))));
}

/**
 * @param {Cluster} cluster
 * @param {Monitor} monitor
 */
function clustered(cluster, monitor) {
  if (cluster.nodes.length === 0) {
    return h('section.card', empty('nodes', 'This node is looking for its cluster'));
  }
  return [
    figures(cluster),
    card('Shards', null, shardMap(cluster)),
    h('div.members', cluster.nodes.map((it) => h('div', { key: it.name }, card(
      [name(it.name), badge(TONES[it.state] ?? 'plain', capitalized(it.state))],
      drainOrRemoveButton(it),
      nodeFacts(it.name, monitor, it))))),
  ];
}

/** @param {Cluster} cluster */
function figures({ nodes: members, shards, replicas, tolerated_failures: spare }) {
  const serving = members.filter((it) => it.state === 'serving').length;
  const led = shards.filter((it) => it.leader !== null).length;
  return tiles([
    {
      label: 'Nodes serving',
      value: `${serving} of ${members.length}`,
      note: `${plural(replicas, 'replica')} of each shard`,
      tone: serving < members.length && 'warn',
    },
    {
      label: 'Failures it can take',
      value: count(spare),
      note: 'without stopping a shard',
      tone: spare === 0 && 'warn',
    },
    {
      label: 'Shards with a leader',
      value: `${led} of ${shards.length}`,
      note: 'only these can commit',
      tone: led < shards.length && 'bad',
    },
    {
      label: 'Shards moving',
      value: count(shards.filter((it) => it.moving).length),
      note: 'to another node',
    },
  ]);
}

/**
 * @param {string} node
 * @param {Monitor} monitor
 * @param {Member} [member]
 */
function nodeFacts(node, { stats: { data } }, member) {
  const [own, rates] = [data?.nodes.find((it) => it.node === node), data?.byNode.get(node)];
  const [free, size] = [own?.disk_free_bytes ?? 0, own?.disk_size_bytes];
  const sickness = member && SICK_DISKS[member.disk];
  return facts([
    ['Address', member && name(member.address)],
    ['Zone', member?.zone && name(member.zone)],
    ['Shards', member && `Holds ${member.copies}, leads ${member.leads}`],
    ['Metadata group', member && (member.voter ? 'Votes' : 'Does not vote')],
    ['Catching up', member?.behind ? plural(member.behind, 'replica') : null],
    ['Disk state', sickness && badge('bad', sickness)],
    ['Connections', count(own?.connections)],
    ['Messages/s', own && `${compact(rates?.received)} in, ${compact(rates?.sent)} out`],
    ['Commit p99', own && latency(rates?.p99)],
    ['Uptime', own && duration(own.uptime_seconds)],
    ['Version', own?.version],
    ['Disk', size && h('span.disk', `${bytes(free)} free of ${bytes(size)}`,
      bar(1 - free / size, own?.low_on_space ? 'bad' : 'info'))],
  ]);
}

/** @param {Member} member */
function drainOrRemoveButton({ name: node, state, up }) {
  if (state === 'removed' || (state === 'draining' && up)) return null;
  const [label, effect] = up
    ? ['Drain', 'Its shards and clients move to the other nodes, and it leaves the cluster.']
    : ['Remove', 'It leaves the cluster for good, and other nodes rebuild its replicas.'];
  return action({
    label,
    kind: 'small danger',
    question: { title: `${label} this node?`, subject: name(node), effect },
    async run() {
      await change('POST', `cluster/nodes/${encodeURIComponent(node)}/${label.toLowerCase()}`);
      return 'The cluster has accepted the request.';
    },
  });
}

function reloadButton() {
  return action({
    label: 'Reload config',
    question: {
      title: 'Reload the config?',
      effect: 'Every node reads its config again, with its users and ACLs.',
    },
    run: () => change('POST', 'reload').then(() => 'Every node has reloaded its config.'),
  });
}
