//! Prints an answer of the admin API: as JSON with `--json`, and otherwise as text.

use std::fmt::Display;
use std::io::{self, Write};

use clap::Args;
use serde::de::DeserializeOwned;

use crate::answer::{Answer, Omissions};
use crate::error::Error;
use crate::table::plain;

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// Print the API's JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Output {
    /// Prints the answer's JSON, or what `text` makes of its body. If the answer is incomplete,
    /// that is said on standard error.
    pub fn print<T: DeserializeOwned, D: Display>(
        self,
        answer: &Answer<T>,
        text: impl FnOnce(&T) -> D,
    ) -> Result<(), Error> {
        let Omissions { unanswered, next } = answer.omissions();
        for node in &unanswered {
            warn(format!("{} has not answered", plain(node)));
        }
        if self.json {
            return write_line(answer);
        }
        if next.is_some() {
            _ = writeln!(io::stderr(), "There are more than these. Use --limit or --all.");
        }
        write_line(text(&answer.body()?))
    }
}

pub fn warn(text: impl Display) {
    _ = writeln!(io::stderr(), "warning: {text}");
}

pub fn write_line(text: impl Display) -> Result<(), Error> {
    write(format!("{text}\n").as_bytes())
}

/// Unlike `print!`, this does not panic if standard output is closed.
pub fn write(bytes: &[u8]) -> Result<(), Error> {
    let mut out = io::stdout();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(Error::Output)
}
