// The totals, live charts, and who is furthest behind.

import { get } from '../data/api.js';
import { HISTORY_SECONDS } from '../data/monitor.js';
import { poll } from '../data/poll.js';
import { h } from '../page/dom.js';
import { bytes, compact, count, duration, latency, plural } from '../page/format.js';
import { link, remember } from '../page/route.js';
import { redraw } from '../page/screen.js';
import { chart } from '../widgets/chart.js';
import { dropsByCause } from '../widgets/drops.js';
import { card, heading, presence, tiles } from '../widgets/layout.js';
import { sessionLink } from '../widgets/message.js';
import { empty, loaded } from '../widgets/states.js';
import { gauge, table } from '../widgets/table.js';
import { ordered } from './sessions.js';

/** @typedef {import('../data/monitor.js').Monitor} Monitor */
/** @typedef {import('../data/schema.js').Session} Session */

const SPANS_SECONDS = [60, 300, HISTORY_SECONDS];
const BEHIND = { sort: 'queued', behind: true, limit: 5 };

/**
 * @param {Monitor} monitor
 * @returns {import('../page/route.js').View}
 */
export function overview(monitor) {
  return (params, until) => {
    let span = SPANS_SECONDS.find((it) => `${it}` === params.get('span')) ?? SPANS_SECONDS[0];
    const charts = chartsOf(monitor);
    const behind = furthestBehindCard(until);

    /** @param {number} seconds */
    function spanButton(seconds) {
      function onclick() {
        span = seconds;
        remember({ span });
        redraw();
      }
      return h('button', { 'aria-pressed': seconds === span, onclick }, duration(seconds));
    }

    return () => [
      heading('Overview', summary(monitor), h('div.segments',
        { role: 'group', 'aria-label': 'Span of the charts' }, SPANS_SECONDS.map(spanButton))),
      totals(monitor),
      h('div.columns', charts.map((draw) => draw(span))),
      h('div.columns',
        behind(),
        card('Drops by cause', null, loaded(monitor.status, dropsByCause))),
    ];
  };
}

/** @param {AbortSignal} until */
export function furthestBehindCard(until) {
  /** @type {import('../data/poll.js').Poll<{ sessions: Session[] }>} */
  const behind = poll((signal) => get('sessions', { query: BEHIND, signal }), until);
  return () => card('Furthest behind', h('a', { href: link('sessions') }, 'All sessions'),
    loaded(behind, ({ sessions }) => furthestBehind(ordered(sessions, BEHIND.sort))));
}

/** @param {Monitor} monitor */
function summary({ stats: { data } }) {
  const size = data ? data.nodes.length + data.unanswered.length : 1;
  return size > 1 ? `The whole cluster of ${size} nodes, live` : 'This broker, live';
}

/** @param {Monitor} monitor */
function totals({ stats, status: { data } }) {
  return tiles([
    { label: 'Connections', value: count(stats.data?.total.connections), note: 'open now' },
    { label: 'Sessions', value: count(data?.sessions), note: 'online or not' },
    { label: 'Subscriptions', value: count(data?.subscriptions), note: 'of all sessions' },
    { label: 'Queued', value: count(data?.queued), note: `${bytes(data?.queued_bytes)} stored` },
    { label: 'Retained', value: count(data?.retained), note: 'topics with a value' },
    {
      label: 'Dropped',
      value: count(data?.dropped),
      note: data && `for ${plural(Object.keys(data.dropped_by_cause).length, 'cause')}`,
      tone: Boolean(data?.dropped) && 'warn',
    },
  ]);
}

/** @param {Monitor} monitor */
function chartsOf({ rates, totals: stored }) {
  return [
    chart({
      title: 'Messages',
      unit: 'per second',
      lines: [{ label: 'In', read: (it) => it.received }, { label: 'Out', read: (it) => it.sent }],
      format: compact,
      minStep: 1,
    }, rates),
    chart({
      title: 'Commit latency',
      lines: [{ label: 'p50', read: (it) => it.p50 }, { label: 'p99', read: (it) => it.p99 }],
      format: latency,
      minStep: 0.0001,
    }, rates),
    chart({
      title: 'Backlog',
      unit: 'messages',
      lines: [{ label: 'Queued', read: (it) => it.queued }],
      format: compact,
      minStep: 1,
    }, stored),
    chart({
      title: 'Network',
      unit: 'per second',
      lines: [
        { label: 'In', read: (it) => it.bytesReceived },
        { label: 'Out', read: (it) => it.bytesSent },
      ],
      format: bytes,
      minStep: 100,
      base: 1024,
    }, rates),
  ];
}

/** @param {Session[]} sessions */
function furthestBehind(sessions) {
  if (sessions.length === 0) return empty('check', 'Nobody is behind');
  return table('Furthest behind', [
    { title: 'Client', kind: 'text', cell: (it) => sessionLink(it.client_id) },
    { title: 'State', kind: 'extra', cell: (it) => presence(it) },
    { title: 'Queued', kind: 'number', cell: (it) => gauge(it.queued, sessions[0].queued) },
    { title: 'Oldest', kind: 'number', cell: (it) => duration(it.oldest_age_seconds) },
  ], sessions, (it) => it.client_id);
}
