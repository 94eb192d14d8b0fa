// The overview that a tenant's token gets: its usage, and who is furthest behind.

import { heading } from '../widgets/layout.js';
import { loaded } from '../widgets/states.js';
import { furthestBehindCard } from './overview.js';
import { usageCharts, usageTiles } from './quotas.js';

/**
 * @param {import('../data/tenant-monitor.js').TenantMonitor} monitor
 * @returns {import('../page/route.js').View}
 */
export function tenantOverview(monitor) {
  return (_, until) => {
    const [charts, behind] = [usageCharts(monitor), furthestBehindCard(until)];
    return () => [
      heading('Overview', 'What this tenant uses, against its quotas'),
      loaded(monitor.tenant, (it) => [usageTiles(it), charts(), behind()]),
    ];
  };
}
