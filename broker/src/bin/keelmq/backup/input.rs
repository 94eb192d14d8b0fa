//! The two sources of an archive. After a signal their next read fails, and the caller cleans up.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Bytes, Incoming};

use super::partial_file::PartialFile;
use crate::signals::Signals;

/// Longer than the broker waits for a shard.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Interruptible(pub Signals, pub File);

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.check()?;
        self.1.read(buffer)
    }
}

/// The body of the API's answer. All that is read of it is also appended to a file.
pub struct Download<'a> {
    signals: Signals,
    body: Incoming,
    unread: Bytes,
    partial: &'a mut PartialFile,
}

impl<'a> Download<'a> {
    pub fn new(signals: Signals, body: Incoming, partial: &'a mut PartialFile) -> Self {
        Self { signals, body, unread: Bytes::new(), partial }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() {
            let frame = async { tokio::time::timeout(IDLE_TIMEOUT, self.body.frame()).await };
            self.unread = match self.signals.race(frame)? {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(None) => return Ok(0),
                Ok(Some(Err(_))) | Err(_) => {
                    return Err(io::Error::other("the broker has stopped sending. See its log"));
                }
            };
            self.partial.append(&self.unread)?;
        }
        let part = self.unread.split_to(buffer.len().min(self.unread.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}
