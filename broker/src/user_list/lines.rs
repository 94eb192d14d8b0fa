//! Reads numbered lines of bounded length, which end in LF, CRLF or CR.

use std::io::{BufRead, BufReader, Read};

use super::{Error, MAX_LINE_BYTES, MAX_LINES};

pub struct Lines<R> {
    text: BufReader<R>,
    line: Vec<u8>,
    number: u64,
    /// The last line has ended in CR, so an LF that comes next belongs to it.
    is_after_cr: bool,
}

impl<R: Read> Lines<R> {
    pub fn new(text: R) -> Self {
        Self { text: BufReader::new(text), line: Vec::new(), number: 0, is_after_cr: false }
    }

    /// The next line without its ending, and its number.
    pub fn next(&mut self) -> Result<Option<(u64, &[u8])>, Error> {
        if self.is_after_cr && self.text.fill_buf()?.starts_with(b"\n") {
            self.text.consume(1);
        }
        if self.text.fill_buf()?.is_empty() {
            return Ok(None);
        }
        self.number += 1;
        if self.number > MAX_LINES {
            return Err(Error::File("the file has more than 5 million lines; split it".into()));
        }
        self.read_line()?;
        Ok(Some((self.number, &self.line)))
    }

    fn read_line(&mut self) -> Result<(), Error> {
        self.line.clear();
        loop {
            let ready = self.text.fill_buf()?;
            let length = ready.iter().position(|it| matches!(it, b'\r' | b'\n'));
            let (part, rest) = ready.split_at(length.unwrap_or(ready.len()));
            self.line.extend_from_slice(part);
            if self.line.len() > MAX_LINE_BYTES {
                return Err(Error::Line(self.number, "the line is longer than 64 KiB".into()));
            }
            self.is_after_cr = rest.starts_with(b"\r");
            let (taken, is_whole) = (part.len(), ready.is_empty() || length.is_some());
            self.text.consume(taken + usize::from(length.is_some()));
            if is_whole {
                return Ok(());
            }
        }
    }
}
