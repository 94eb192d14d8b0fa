// Light or dark: as the system has it, unless the other has been chosen.

import { redraw } from './screen.js';
import { load, store } from './stored.js';

const system = matchMedia('(prefers-color-scheme: dark)');
system.addEventListener('change', redraw);

let chosen = load('localStorage', 'theme');

export function isDark() {
  return chosen ? chosen === 'dark' : system.matches;
}

export function applyTheme() {
  document.documentElement.dataset.theme = chosen ?? 'system';
}

export function toggleTheme() {
  const dark = !isDark();
  chosen = dark === system.matches ? null : dark ? 'dark' : 'light';
  store('localStorage', 'theme', chosen);
  applyTheme();
  redraw();
}
