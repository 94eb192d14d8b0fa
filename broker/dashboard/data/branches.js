// The open branches of the tree of retained topics. Only they are read, and kept fresh.

import { get } from './api.js';
import { poll } from './poll.js';

/** @typedef {import('./schema.js').Level} Level */
/** @typedef {ReturnType<typeof startBranches>} Branches */

/**
 * @typedef {object} Branch
 * @property {import('./poll.js').Poll<{ levels: Level[], hasMore: boolean }>} children
 * @property {() => void} showMore
 * @property {AbortController} lifetime
 */

const PAGE_SIZE = 100;
const PREVIEW_BYTES = 128;
const EVERY_MS = 3000;

/** @param {AbortSignal} until */
export function startBranches(until) {
  const root = startBranch(null);
  /** @type {Map<string, Branch>} */
  const opened = new Map();
  until.addEventListener('abort', () => {
    [root, ...opened.values()].forEach((branch) => branch.lifetime.abort());
  });
  return {
    root,
    opened,
    /** @param {string} topic */
    toggle(topic) {
      if (!opened.has(topic)) {
        opened.set(topic, startBranch(topic));
        return;
      }
      for (const [other, branch] of opened) {
        if (other !== topic && !other.startsWith(`${topic}/`)) continue;
        branch.lifetime.abort();
        opened.delete(other);
      }
    },
  };
}

/**
 * @param {string | null} parent
 * @returns {Branch}
 */
function startBranch(parent) {
  const lifetime = new AbortController();
  let wanted = PAGE_SIZE;
  const children = poll(async (signal) => {
    /** @type {Level[]} */
    const levels = [];
    /** @type {string | null} */
    let cursor = null;
    do {
      const query = { parent, cursor, limit: PAGE_SIZE, max_payload: PREVIEW_BYTES };
      /** @type {{ levels: Level[], next: string | null }} */
      const page = await get('retained/tree', { query, signal });
      levels.push(...page.levels);
      cursor = page.next;
    } while (cursor && levels.length < wanted);
    return { levels, hasMore: cursor !== null };
  }, lifetime.signal, { everyMs: EVERY_MS });

  function showMore() {
    wanted += PAGE_SIZE;
    children.refresh();
  }

  return { children, showMore, lifetime };
}
