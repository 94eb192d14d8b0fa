// A tenant's quotas: its usage against them, and the form that sets them.

import { change, checkUnused, pathOf } from '../data/api.js';
import { h } from '../page/dom.js';
import { bytes, compact, count } from '../page/format.js';
import { chart } from '../widgets/chart.js';
import { BYTES, amountField, field, numberOf, textOf } from '../widgets/form.js';
import { bar, tiles } from '../widgets/layout.js';
import { name } from '../widgets/text.js';

/** @typedef {import('../data/schema.js').Tenant} Tenant */
/** @typedef {import('../data/tenant-monitor.js').TenantMonitor} TenantMonitor */

/**
 * @typedef {object} Quota
 * @property {Extract<keyof Tenant, `max_${string}`>} key
 * @property {string} label
 * @property {(tenant: Tenant & { rate?: number | null }) => number | null} used
 * @property {(value: number | null) => string} format
 * @property {string} [hint]
 */

const NEARLY_FULL = 0.8;
const CHART_SECONDS = 300;

/** @type {Record<'connections' | 'sessions' | 'stored' | 'rate' | 'users', Quota>} */
export const QUOTAS = {
  connections: {
    key: 'max_connections',
    label: 'Connections',
    used: (it) => it.usage.connections,
    format: count,
  },
  sessions: {
    key: 'max_sessions',
    label: 'Sessions',
    used: (it) => it.usage.sessions,
    format: count,
    hint: 'The persistent ones.',
  },
  stored: {
    key: 'max_stored_bytes',
    label: 'Stored',
    used: (it) => it.usage.stored_bytes,
    format: bytes,
    hint: 'Its queued, retained and delayed messages, and its dead letters.',
  },
  rate: {
    key: 'max_message_rate',
    label: 'Publishes a second',
    used: (it) => it.rate ?? null,
    format: count,
    hint: 'Faster clients are slowed down.',
  },
  users: {
    key: 'max_users',
    label: 'Users',
    used: (it) => it.usage.users,
    format: count,
    hint: "The tenant's own token adds none beyond this.",
  },
};

/** @param {Tenant} tenant */
export function usageTiles(tenant) {
  return tiles(Object.values(QUOTAS).map(({ key, label, used, format }) => {
    const [value, max] = [used(tenant), tenant[key]];
    const note = max === null ? 'no limit' : [`of ${format(max)}`, fullness(value, max)];
    return { label, value: format(value), note };
  }));
}

/**
 * @param {Quota} quota
 * @param {Tenant} tenant
 */
export function usageCell({ key, used, format }, tenant) {
  const [value, max] = [used(tenant), tenant[key]];
  return h('span.usage', format(value),
    max !== null && [h('span.faint', ` of ${format(max)}`), fullness(value, max)]);
}

/** @param {TenantMonitor} monitor */
export function usageCharts({ history }) {
  const scale = { format: compact, minStep: 1 };
  const charts = [
    chart({
      title: 'Publishes',
      unit: 'per second',
      lines: [{ label: 'In', read: (it) => it.rate }],
      ...scale,
    }, history),
    chart({
      title: 'Connections',
      lines: [{ label: 'Open', read: (it) => it.usage.connections }],
      ...scale,
    }, history),
  ];
  return () => h('div.columns', charts.map((draw) => draw(CHART_SECONDS)));
}

/**
 * @param {Tenant | null} old
 * @returns {import('../widgets/form.js').Form}
 */
export function quotasForm(old) {
  return {
    title: old ? 'Edit the quotas' : 'Add a tenant',
    verb: old ? 'Save' : 'Add',
    fields: () => [
      old ? h('p.subject', name(old.name)) : field('Name', { name: 'name', required: true },
        'Up to 64 letters, digits, dashes, underscores and dots.'),
      h('p.faint', 'A quota is for the whole cluster. A lower one takes nothing away.'),
      Object.values(QUOTAS).map((quota) => quotaField(quota, old?.[quota.key])),
    ],
    async run(values) {
      const path = pathOf('tenants', old?.name ?? textOf(values, 'name') ?? '');
      const quotas = Object.values(QUOTAS).map(({ key }) => [key, numberOf(values, key)]);
      if (!old) await checkUnused(path, 'tenant');
      await change('PUT', path, { body: Object.fromEntries(quotas) });
      return old ? 'Saved the quotas.' : 'Added the tenant.';
    },
  };
}

/**
 * @param {Quota} quota
 * @param {number | null | undefined} value
 */
function quotaField({ key, label, format, hint }, value) {
  return format === bytes
    ? amountField(label, { name: key, units: BYTES, value, empty: 'No limit' }, hint)
    : field(label, { name: key, type: 'number', min: 0, value, placeholder: 'No limit' }, hint);
}

/**
 * @param {number | null} used
 * @param {number} max
 */
function fullness(used, max) {
  const share = max === 0 ? 1 : (used ?? 0) / max;
  return bar(share, share >= 1 ? 'bad' : share >= NEARLY_FULL ? 'warn' : 'info');
}
