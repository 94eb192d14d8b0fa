// The form that asks for a token.

import { access, signIn } from '../data/access.js';
import { h } from '../page/dom.js';
import { focusOn } from '../page/screen.js';
import { isBusy, whileBusy } from '../widgets/action.js';
import { logo } from '../widgets/icons.js';
import { notice } from '../widgets/layout.js';

export function signInForm() {
  document.title = 'Sign in · KeelMQ';
  focusOn('#token');

  /** @param {SubmitEvent & { currentTarget: HTMLFormElement }} event */
  function onsubmit(event) {
    event.preventDefault();
    const [field, button] = event.currentTarget.elements;
    if (!(field instanceof HTMLInputElement) || isBusy(button)) return;
    field.select();
    whileBusy(button, () => signIn(field.value.trim()));
  }

  // The field has no `name`, so no browser could put it into a URL.
  return () => h('main.sign-in', { key: 'sign-in' }, h('form.card', { onsubmit },
    logo(44),
    h('h1', 'Sign in to KeelMQ'),
    h('label.field', 'Token',
      h('input', { id: 'token', type: 'password', required: true, autocomplete: 'off' })),
    access.refusal && notice('bad', access.refusal),
    h('button.primary', 'Sign in'),
    h('p.faint',
      'The node keeps its tokens in its data folder, unless its config names other files. ',
      h('code', 'admin.token'), ' may do everything, and ', h('code', 'read-only.token'),
      " may only look. A tenant's token comes from the operator.")));
}
