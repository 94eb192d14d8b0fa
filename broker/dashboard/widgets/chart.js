// A line chart of the recent past. Its legend has the latest values, or those that are pointed at.

import { h } from '../page/dom.js';
import { clock, duration } from '../page/format.js';
import { redraw } from '../page/screen.js';

/**
 * @template T
 * @typedef {object} ChartOptions
 * @property {string} title
 * @property {string} [unit]
 * @property {{ label: string, read: (value: T) => number | null }[]} lines
 * @property {(value: number | null) => string} format
 * @property {number} minStep Between two lines of the grid.
 * @property {number} [base] 1,024 for bytes.
 */

/** @typedef {{ x: number, y: number | null }} Point */

/** The drawing is this wide and high, and is stretched to fit. */
const SIZE = 1000;
const STEPS = 4;

/**
 * @template T
 * @param {ChartOptions<T>} plan
 * @param {import('../data/monitor.js').History<T>} history
 * @returns {(seconds: number) => import('../page/dom.js').Content}
 */
export function chart({ title, unit, lines, format, minStep, base = 1000 }, history) {
  /** @type {number | null} From 0 at the left to 1. */
  let pointer = null;

  /** @param {number | null} share */
  function pointAt(share) {
    pointer = share === null ? null : Math.min(1, Math.max(0, share));
    redraw();
  }

  const handlers = {
    /** @param {PointerEvent & { currentTarget: HTMLElement }} event */
    onpointermove({ clientX, currentTarget }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      pointAt((clientX - left) / width);
    },
    /** @param {KeyboardEvent} event */
    onkeydown({ key }) {
      const step = { ArrowLeft: -0.02, ArrowRight: 0.02 }[key];
      if (step) pointAt((pointer ?? 1) + step);
    },
    onpointerleave: () => pointAt(null),
    onblur: () => pointAt(null),
  };

  return (seconds) => {
    const end = history.at(-1)?.time ?? 0;
    /** @param {number} time */
    const shareOf = (time) => 1 - (end - time) / (seconds * 1000);
    // One sample from before the span is included, so that the line starts at the left edge.
    const samples = history.slice(Math.max(0, history.findIndex((it) => shareOf(it.time) > 0) - 1));
    const series = lines.map(({ read }) => (
      samples.map(({ time, value }) => ({ x: shareOf(time), y: value && read(value) }))
    ));
    const peak = Math.max(0, ...series.flat().map(({ y }) => y ?? 0));
    const step = roundStep(Math.max(peak / STEPS, minStep), base);
    const index = nearest(series[0], pointer ?? 1);
    const marked = pointer === null ? undefined : samples[index];

    return h('section.card.chart',
      h('header',
        h('h2', title, unit && h('span.unit', unit)),
        h('dl.legend', lines.map(({ label }, line) => h('div', { class: `line-${line}` },
          h('dt', label), h('dd', format(series[line][index]?.y ?? null)))))),
      h('div.axes',
        h('div.y', { 'aria-hidden': true },
          Array.from({ length: STEPS + 1 }, (_, it) => h('span', format(step * (STEPS - it))))),
        h('div.plot', { tabindex: 0, role: 'img', 'aria-label': `${title} over time`, ...handlers },
          h('svg', { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: 'none' },
            series.map((points, line) => paths(points, step * STEPS, `line-${line}`))),
          marked && h('div.marker', { style: { '--share': Math.max(0, shareOf(marked.time)) } },
            h('span', clock(marked.time)))),
        h('div.x', { 'aria-hidden': true },
          [seconds, seconds / 2].map((ago) => h('span', `${duration(ago)} ago`)),
          h('span', 'now'))));
  };
}

/**
 * @param {Point[]} points
 * @param {number} top
 * @param {string} line
 */
function paths(points, top, line) {
  /** @type {number[][][]} The stretches between gaps. */
  const runs = [[]];
  for (const { x, y } of points) {
    if (y === null) runs.push([]);
    else runs[runs.length - 1].push([x, 1 - y / top].map((it) => Math.round(it * SIZE)));
  }
  const drawn = runs.filter((run) => run.length > 0);
  // With `h0`, a lone point is a dot.
  const strokes = drawn.map((run) => `M${run.join('L')}h0`);
  const areas = drawn.map((run, index) => `${strokes[index]}V${SIZE}H${run[0][0]}z`);
  return [
    h('path.area', { class: line, d: areas.join('') }),
    h('path.stroke', { class: line, d: strokes.join('') }),
  ];
}

/**
 * The least round number that is no smaller than `least`.
 * @param {number} least
 * @param {number} base
 */
function roundStep(least, base) {
  const unit = base ** Math.max(0, Math.floor(Math.log(least) / Math.log(base)));
  const power = unit * 10 ** Math.floor(Math.log10(least / unit));
  return [1, 2, 3, 5].map((it) => it * power).find((it) => it >= least) ?? 10 * power;
}

/**
 * @param {Point[]} points
 * @param {number} x
 */
function nearest(points, x) {
  const distances = points.map((point) => Math.abs(point.x - x));
  return distances.indexOf(Math.min(...distances));
}
