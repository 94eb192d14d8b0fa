// Saves text from the page as a file.

/** The cells from which the broker's CSV import takes one apostrophe off again. */
const FORMULA = /^'*[=+\-@]/;

/** The browser has begun to read the file by then. */
const RELEASE_MS = 60_000;

/**
 * @param {string} fileName
 * @param {string} type
 * @param {string} text
 */
export function download(fileName, type, text) {
  const anchor = document.createElement('a');
  anchor.href = URL.createObjectURL(new Blob([text], { type }));
  anchor.download = fileName;
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), RELEASE_MS);
}

/**
 * CSV for a spreadsheet. A cell that would run as a formula gets an apostrophe in front.
 * @param {string[][]} rows
 */
export function spreadsheet(rows) {
  /** @param {string} text */
  function cell(text) {
    const guard = FORMULA.test(text) ? "'" : '';
    return `"${guard}${text.replaceAll('"', '""')}"`;
  }
  // Without the byte order mark, Excel does not read it as UTF-8.
  return `\ufeff${rows.map((row) => `${row.map(cell).join(',')}\r\n`).join('')}`;
}
