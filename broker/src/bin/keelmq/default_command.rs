//! Lets `keelmq sessions` stand for `keelmq sessions list`, and likewise for the other lists.

use clap::Parser;

use crate::error::Error;

/// Returns `command`, or the list command with `options` if none was given.
///
/// A list's options before another command are an error. clap can check that too, but would then
/// also refuse `-c` before a command.
pub fn or_list<C, L: Parser + PartialEq>(
    command: Option<C>,
    options: L,
    list: fn(L) -> C,
) -> Result<C, Error> {
    match command {
        Some(command) if options == L::parse_from([""]) => Ok(command),
        Some(_) => Err(Error::MisplacedOptions),
        None => Ok(list(options)),
    }
}
