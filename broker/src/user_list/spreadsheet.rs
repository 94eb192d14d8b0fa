//! What a spreadsheet does to text, and how to keep it from that.

use std::borrow::Cow;

/// Puts an apostrophe before text that would run as a formula.
pub fn escape(text: &str) -> Cow<'_, str> {
    if needs_apostrophe(text) { format!("'{text}").into() } else { text.into() }
}

/// Undoes [`escape`].
pub fn unescape(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|text| needs_apostrophe(text)).unwrap_or(cell)
}

/// The name `'=a` needs one too, or it would come back as `=a`.
fn needs_apostrophe(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(['=', '+', '-', '@'])
}

/// Says what is wrong with a cell that a spreadsheet or a database has written in place of its text.
pub fn damage(cell: &str) -> Option<&'static str> {
    const PLACEHOLDERS: [&str; 9] =
        ["NULL", "\\N", "NaN", "N/A", "#N/A", "#NAME?", "#REF!", "#VALUE!", "#ERROR!"];
    if PLACEHOLDERS.iter().any(|it| it.eq_ignore_ascii_case(cell)) {
        return Some("stands for a missing value; leave the cell empty, or fill it in");
    }
    let is_digits = |text: &str| text.bytes().all(|it| it.is_ascii_digit() || b".,".contains(&it));
    let (mantissa, exponent) = cell.split_once("E+")?;
    (is_digits(mantissa) && is_digits(exponent) && !mantissa.is_empty())
        .then_some("is a number that a spreadsheet has rounded; format the column as text")
}
