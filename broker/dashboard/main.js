// Shows the sign-in form or the dashboard, whichever the token allows.

import { access, resume } from './data/access.js';
import { show } from './page/screen.js';
import { applyTheme } from './page/theme.js';
import { shell } from './views/shell.js';
import { signInForm } from './views/sign-in.js';

/** @type {{ login: typeof access.login, draw: () => import('./page/dom.js').Content } | null} */
let current = null;

applyTheme();
resume().then(() => show(() => {
  const { login } = access;
  if (current?.login !== login) current = { login, draw: login ? shell(login) : signInForm() };
  return current.draw();
}));
