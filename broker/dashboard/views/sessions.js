// All sessions, the longest backlog first.

import { pages } from '../data/pages.js';
import { h } from '../page/dom.js';
import { bytes, duration } from '../page/format.js';
import { remember } from '../page/route.js';
import { redraw } from '../page/screen.js';
import { heading, presence, tag } from '../widgets/layout.js';
import { sessionLink } from '../widgets/message.js';
import { searchField } from '../widgets/search.js';
import { empty, loaded } from '../widgets/states.js';
import { figure, gauge, pager, table } from '../widgets/table.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').Session} Session */
/** @typedef {import('../widgets/table.js').Column<Session>} Column */
/** @typedef {{ search: string | null, sort: string, behind: true | null }} Selection */

/** @type {import('../page/route.js').View} */
export function sessions(params, until) {
  /** @type {Selection} */
  const selection = {
    search: params.get('search'),
    sort: params.get('sort') ?? 'queued',
    behind: params.has('behind') || null,
  };
  /** @type {import('../data/pages.js').Pages<{ sessions: Session[] }>} */
  const list = pages('sessions', () => selection, until);
  const search = searchField('Search client ids', selection.search,
    (text) => select({ search: text }));

  /** @param {Partial<Selection>} changes */
  function select(changes) {
    if (until.aborted) return;
    remember(Object.assign(selection, changes));
    list.restart();
    redraw();
  }

  /** @type {(sort: string) => Column['sort']} */
  const sortBy = (sort) => ({
    order: sort !== selection.sort ? null : sort === 'client_id' ? 'ascending' : 'descending',
    choose: () => select({ sort }),
  });

  return () => [
    heading('Sessions', 'Who is behind, by how much, and for how long'),
    h('section.card',
      h('div.toolbar',
        search,
        h('label.check', h('input', {
          type: 'checkbox',
          checked: params.has('behind'),
          onchange: ({ target }) => select({ behind: target.checked || null }),
        }), 'Only those behind')),
      loaded(list.page, ({ sessions: rows }) => (rows.length > 0
        ? table('Sessions', columns(rows, sortBy), ordered(rows, selection.sort), keyOf)
        : nothing(selection))),
      pager(list)),
  ];
}

/**
 * The broker ranks sessions a moment before it reads their figures, which may have moved since.
 * @param {Session[]} rows
 * @param {string} sort
 */
export function ordered(rows, sort) {
  /** @param {Session} it */
  const size = (it) => (
    { queued: it.queued, oldest_age: it.oldest_age_seconds, dropped: it.dropped }[sort] ?? 0
  );
  return [...rows].sort((a, b) => size(b) - size(a));
}

/** @param {Session} session */
function keyOf(session) {
  return session.client_id;
}

/** @param {Selection} selection */
function nothing({ search, behind }) {
  if (search) return empty('search', 'No session matches', 'Any part of a client id will do.');
  if (behind) return empty('check', 'Nobody is behind');
  return empty('sessions', 'No sessions', 'A client shows here as soon as it connects.');
}

/**
 * @param {Session[]} rows
 * @param {(sort: string) => Column['sort']} sortBy
 * @returns {Column[]}
 */
function columns(rows, sortBy) {
  const most = Math.max(...rows.map((it) => it.queued));
  return [
    {
      title: 'Client',
      kind: 'text',
      sort: sortBy('client_id'),
      cell: (it) => h('span.pair', sessionLink(it.client_id), !it.persistent && tag('clean')),
    },
    { title: 'State', cell: (it) => presence(it) },
    { title: 'Node', kind: 'extra', cell: (it) => it.connection && name(it.connection.node) },
    {
      title: 'Queued',
      kind: 'number',
      sort: sortBy('queued'),
      cell: (it) => gauge(it.queued, most),
    },
    { title: 'Size', kind: 'number extra', cell: (it) => it.queued > 0 && bytes(it.queued_bytes) },
    { title: 'In flight', kind: 'number extra', cell: (it) => figure(it.inflight) },
    {
      title: 'Oldest',
      kind: 'number',
      sort: sortBy('oldest_age'),
      cell: (it) => it.oldest_age_seconds !== null && duration(it.oldest_age_seconds),
    },
    {
      title: 'Dropped',
      kind: 'number',
      sort: sortBy('dropped'),
      cell: (it) => figure(it.dropped, 'warn'),
    },
  ];
}
