//! Parses a request's body as it arrives, on a thread of its own. Each stage waits for the next, so
//! only a few batches are in memory.

use std::io::{self, Read};
use std::mem;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use bytesize::ByteSize;
use futures_util::StreamExt;
use keelmq_storage::directory::Role;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::admin::caller::Caller;
use crate::admin::error::ApiError;
use crate::user_list::{Entry, Error, Format, List, Password, Record};

const MAX_FILE_BYTES: u64 = 2 << 30;
/// JSON is read whole, into several times its size.
const MAX_JSON_BYTES: u64 = 256 << 20;
const MAX_TENANT_JSON_BYTES: u64 = 16 << 20;

const BATCH_BYTES: usize = 256 << 10;
/// About what a row takes, besides its rules, the names of its roles and a plain password.
const ROW_BYTES: usize = 256;

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A browser reads no answer before it has sent all. So the rest of a file that is refused is read and
/// dropped, for up to this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Upload {
    batches: mpsc::Receiver<Vec<Entry>>,
    parser: JoinHandle<Result<Vec<String>, Error>>,
}

/// `None` is the end of the file. A channel that closes without it has been cut short.
type Chunk = io::Result<Option<Bytes>>;

struct ChunkReader {
    chunks: mpsc::Receiver<Chunk>,
    rest: Option<Bytes>,
}

impl Upload {
    pub fn receive(body: Body, format: Format, caller: &Caller) -> Result<Self, ApiError> {
        let max_bytes = match (format, caller.tenant()) {
            (Format::DynamicSecurity, None) => MAX_JSON_BYTES,
            (Format::DynamicSecurity, Some(_)) => MAX_TENANT_JSON_BYTES,
            (Format::Csv | Format::PasswordFile, _) => MAX_FILE_BYTES,
        };
        let (declared_bytes, (sender, chunks)) = (body.size_hint().lower(), mpsc::channel(1));
        tokio::spawn(pass_on(body, max_bytes, sender));
        if declared_bytes > max_bytes {
            return Err(Error::Io(too_large(max_bytes)).into());
        }
        let (file, (sender, batches)) =
            (ChunkReader { chunks, rest: Some(Bytes::new()) }, mpsc::channel(1));
        let parser = tokio::task::spawn_blocking(move || parse(format.read(file)?, &sender));
        Ok(Self { batches, parser })
    }

    /// After `None`, [`Self::finish`] tells whether that was all of the file.
    pub async fn next_batch(&mut self) -> Option<Vec<Entry>> {
        self.batches.recv().await
    }

    /// Returns the notes on the file.
    pub async fn finish(self) -> Result<Vec<String>, ApiError> {
        Ok(self.parser.await.map_err(ApiError::unavailable)??)
    }
}

async fn pass_on(body: Body, max_bytes: u64, chunks: mpsc::Sender<Chunk>) {
    let (mut body, mut total_bytes) = (body.into_data_stream(), 0);
    loop {
        let chunk = match timeout(IDLE_TIMEOUT, body.next()).await {
            Ok(Some(Ok(bytes))) => {
                total_bytes += bytes.len() as u64;
                if total_bytes > max_bytes { Err(too_large(max_bytes)) } else { Ok(Some(bytes)) }
            }
            Ok(None) => Ok(None),
            Ok(Some(Err(_))) => Err(cut_short()),
            Err(_) => Err(io::Error::other("no more of the file has arrived for a minute")),
        };
        let is_last = !matches!(chunk, Ok(Some(_)));
        if chunks.send(chunk).await.is_err() || is_last {
            break;
        }
    }
    _ = timeout(DRAIN_TIMEOUT, async { while let Some(Ok(_)) = body.next().await {} }).await;
}

fn parse(list: List<'_>, batches: &mpsc::Sender<Vec<Entry>>) -> Result<Vec<String>, Error> {
    let send = |batch| batches.blocking_send(batch).map_err(|_| cut_short());
    let (mut batch, mut bytes) = (Vec::new(), 0);
    for entry in list.entries {
        bytes += weight(batch.push_mut(entry?));
        if bytes >= BATCH_BYTES {
            send(mem::take(&mut batch))?;
            bytes = 0;
        }
    }
    send(batch)?;
    Ok(list.notes)
}

fn weight(entry: &Entry) -> usize {
    let text_bytes: usize = match &entry.record {
        Record::Role(Role { publish, subscribe, deny, .. }) => {
            publish.iter().chain(subscribe).chain(deny).map(String::len).sum()
        }
        Record::User(user) => {
            let password = if let Password::Plain(it) = &user.password { it.len() } else { 0 };
            password + user.roles.iter().flat_map(|it| &**it).map(|it| it.len()).sum::<usize>()
        }
    };
    ROW_BYTES + entry.name.len() + text_bytes
}

fn too_large(max_bytes: u64) -> io::Error {
    let cause = format!("the file is larger than {}; split it", ByteSize(max_bytes));
    io::Error::new(io::ErrorKind::FileTooLarge, cause)
}

fn cut_short() -> io::Error {
    io::Error::other("the file has not arrived in full")
}

impl Read for ChunkReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.rest.as_ref().is_some_and(Bytes::is_empty) {
            self.rest = self.chunks.blocking_recv().ok_or_else(cut_short)??;
        }
        let Some(rest) = &mut self.rest else { return Ok(0) };
        let part = rest.split_to(buffer.len().min(rest.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match &error {
            Error::Io(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, error)
            }
            _ => Self::invalid(error),
        }
    }
}
