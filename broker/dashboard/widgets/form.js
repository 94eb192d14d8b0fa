// Forms in dialogs, and the fields that they are made of.

import { mayChange } from '../data/access.js';
import { Failure } from '../data/http.js';
import { refreshAll } from '../data/poll.js';
import { h, render } from '../page/dom.js';
import { explain, isBusy, toast, whileBusy } from './action.js';
import { dialog } from './dialog.js';
import { notice } from './layout.js';

/** @typedef {import('../page/dom.js').Content} Content */
/** @typedef {import('../page/dom.js').Props} Props */

/**
 * @typedef {object} Form
 * @property {string} title
 * @property {string} verb The label of the button that sends it.
 * @property {(values: FormData) => Content} fields Drawn again whenever a value changes.
 * @property {(values: FormData) => Promise<string | void>} run Returns what to report.
 */

/** @typedef {[label: string, size: number][]} Units The smallest first. */

/** @type {Units} */
export const SECONDS = [['seconds', 1], ['minutes', 60], ['hours', 3600], ['days', 86_400]];

/** @type {Units} */
export const BYTES = [['bytes', 1], ['KiB', 2 ** 10], ['MiB', 2 ** 20], ['GiB', 2 ** 30]];

const AS_TYPED = { spellcheck: 'false', autocapitalize: 'off' };

/**
 * A button that opens a form. It is not shown with the read-only token.
 * @param {string} label
 * @param {() => Form | Promise<Form>} prepare
 * @param {string} [kind] Classes.
 */
export function formButton(label, prepare, kind) {
  /** @param {{ currentTarget: HTMLElement }} event */
  async function onclick({ currentTarget: button }) {
    if (isBusy(button)) return;
    await whileBusy(button, async () => prepare()).then(
      (form) => button.isConnected && open(form),
      (error) => toast(Failure.of(error).message, 'bad'));
  }
  return mayChange() && h('button', { key: label, class: kind, onclick }, label);
}

/**
 * After a refusal it stays open, with all that was typed.
 * @param {Form} form
 */
function open({ title, verb, fields, run }) {
  const element = document.createElement('form');
  let refusal = '';
  let close = () => {};

  const draw = () => render(element, [
    h('div.body', fields(new FormData(element))),
    refusal && notice('bad', refusal),
    h('footer',
      h('button', { type: 'button', onclick: () => close() }, 'Cancel'),
      h('button.primary', verb)),
  ]);

  element.onchange = draw;
  element.onsubmit = async (event) => {
    event.preventDefault();
    const button = event.submitter ?? element;
    if (isBusy(button)) return;
    try {
      const report = await whileBusy(button, () => run(new FormData(element)));
      close();
      if (report) toast(report);
    } catch (error) {
      refusal = explain(error);
      if (element.isConnected) draw();
      else toast(refusal, 'bad');
    }
    refreshAll();
  };
  // With this method, no browser could put a field into a URL.
  element.method = 'dialog';
  element.autocomplete = 'off';
  draw();
  dialog(title, (dismiss) => {
    close = dismiss;
    return element;
  });
  /** @type {HTMLElement | null} */ (element.querySelector('input, select, textarea'))?.focus();
}

/**
 * @param {string} label
 * @param {Props} props Those of the input.
 * @param {Content} [hint]
 */
export function field(label, props, hint) {
  return labelled(label, `${props.name}`, h('input', { ...AS_TYPED, ...props }), hint);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Record<string, string>} options The labels by their values. The first is the default.
 * @param {Content} [hint]
 */
export function choice(label, name, options, hint) {
  const all = Object.entries(options).map(([value, text]) => h('option', { value }, text));
  return labelled(label, name, h('select', { name }, all), hint);
}

/**
 * @param {Content} label
 * @param {Props} props Those of the input.
 */
export function checkbox(label, props) {
  return h('label.check', h('input', { type: 'checkbox', ...props }), label);
}

/**
 * A list, with an item on each line.
 * @param {string} label
 * @param {string} name
 * @param {string[]} items
 * @param {Content} [hint]
 */
export function linesField(label, name, items, hint) {
  const props = { ...AS_TYPED, name, rows: 3, wrap: 'off' };
  return labelled(label, name, h('textarea.mono', props, items.join('\n')), hint);
}

/**
 * A whole number with a unit, which may be left empty.
 * @param {string} label
 * @param {{ name: string, units: Units, value?: number | null, empty: string }} options
 * @param {Content} [hint]
 */
export function amountField(label, { name, units, value, empty }, hint) {
  const [, size] = value ? units.filter(([, it]) => value % it === 0).at(-1) ?? units[0] : units[2];
  const shown = typeof value === 'number' ? value / size : null;
  return labelled(label, name, h('span.pair',
    h('input.grow', { name, type: 'number', min: 0, value: shown, placeholder: empty }),
    h('select', { name: `${name}_unit`, 'aria-label': 'Unit' },
      units.map(([unit, it]) => h('option', { value: it, selected: it === size }, unit)))), hint);
}

/**
 * `null` for a field that is empty or not shown.
 * @param {FormData} values
 * @param {string} name
 */
export function textOf(values, name) {
  return `${values.get(name) ?? ''}`.trim() || null;
}

/**
 * In the smallest unit, if the field has units.
 * @param {FormData} values
 * @param {string} name
 */
export function numberOf(values, name) {
  const text = textOf(values, name);
  return text === null ? null : Number(text) * Number(values.get(`${name}_unit`) ?? 1);
}

/**
 * Spaces around an item are taken for a slip, unless it has had them before.
 * @param {FormData} values
 * @param {string} name
 * @param {string[]} before
 */
export function linesOf(values, name, before = []) {
  const lines = `${values.get(name) ?? ''}`.split(/\r?\n/);
  return lines.map((line) => (before.includes(line) ? line : line.trim())).filter(Boolean);
}

/**
 * @param {string} label
 * @param {string} key A field keeps what was typed while the fields around it come and go.
 * @param {Content} control
 * @param {Content} hint
 */
function labelled(label, key, control, hint) {
  return h('label.field', { key }, label, control, hint && h('small.faint', hint));
}
