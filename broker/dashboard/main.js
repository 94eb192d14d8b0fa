// Shows the sign-in form or the dashboard, whichever the token allows.

import { access, resume } from './data/access.js';
import { show } from './page/screen.js';
import { applyTheme } from './page/theme.js';
import { shell } from './views/shell.js';
import { signInForm } from './views/sign-in.js';

/** @type {{ grant: typeof access.grant, draw: () => import('./page/dom.js').Content } | null} */
let current = null;

applyTheme();
resume().then(() => show(() => {
  const { grant } = access;
  if (current?.grant !== grant) current = { grant, draw: grant ? shell(grant) : signInForm() };
  return current.draw();
}));
