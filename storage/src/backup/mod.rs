//! Backups of a broker that is serving.
//!
//! A backup holds what a power cut of all nodes could have left at the moment it began. It makes a
//! [`Cut`] through the shards, and then reads their snapshots through the proposer, a page at a
//! time. So it does not matter where the shards are, or how long the reading takes.
//!
//! `proposer/cuts.rs` explains the cut, and `archive` describes the file.

mod archive;
mod error;
mod restore;

use std::collections::VecDeque;

use futures_channel::oneshot;

pub use self::archive::{Contents, Reader};
use self::archive::{Record, Writer};
pub use self::error::Error;
pub use self::restore::{restore, restore_onto};
use crate::admin::Totals;
use crate::ids::{Cut, ShardId};
use crate::request::{Reply, Request};
use crate::snapshot::{SnapshotCursor, SnapshotPage};
use crate::time;
use crate::time::ClockReading;

/// A backup that is being taken. Dropping it frees the snapshots.
pub struct Backup<S: Fn(Request)> {
    submit: S,
    cut: Cut,
    /// The shards take turns, so that no snapshot seems forgotten.
    unread: VecDeque<(ShardId, SnapshotCursor)>,
    /// `None` after the end.
    writer: Option<Writer>,
}

impl<S: Fn(Request)> Backup<S> {
    /// Makes the cut. `submit` hands a request to the store.
    pub async fn begin(submit: S) -> Result<Self, Error> {
        let (cut, shards) = call(&submit, Request::Cut).await?;
        let taken = ClockReading { now: cut.at, wall: time::wall() };
        let unread = ShardId::all(shards).map(|shard| (shard, SnapshotCursor::Header)).collect();
        let mut backup = Self { submit, cut, unread, writer: None };
        let (mut headers, mut totals) = (Vec::new(), Totals::default());
        for _ in 0..shards {
            let Some(page) = backup.next_page().await? else { break };
            headers.extend(page.writes);
            totals.add(&page.totals);
        }
        let writer = backup.writer.insert(Writer::new());
        writer.add(&Record::Begin(Contents::new(shards, taken, &totals)));
        writer.add(&Record::Keys(headers));
        Ok(backup)
    }

    /// The next bytes of the archive, or `None` after its end. An error is final.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(mut writer) = self.writer.take() else { return Ok(None) };
        let page = self.next_page().await?;
        let has_more = page.is_some();
        writer.add(&page.map_or(Record::End, |page| Record::Keys(page.writes)));
        let bytes = writer.take();
        self.writer = has_more.then_some(writer);
        Ok(Some(bytes))
    }

    async fn next_page(&mut self) -> Result<Option<SnapshotPage>, Error> {
        let Some((shard, from)) = self.unread.front().cloned() else { return Ok(None) };
        let read = |reply| Request::ReadSnapshot(shard, self.cut, from, reply);
        let page = call(&self.submit, read).await?;
        let mut page = page.map_err(|cause| Error::Shard { shard: shard.0, cause })?;
        self.unread.pop_front();
        self.unread.extend(page.next.take().map(|next| (shard, next)));
        Ok(Some(page))
    }
}

impl<S: Fn(Request)> Drop for Backup<S> {
    fn drop(&mut self) {
        for (shard, _) in &self.unread {
            let (ignored, _) = oneshot::channel();
            (self.submit)(Request::ReadSnapshot(*shard, self.cut, SnapshotCursor::End, ignored));
        }
    }
}

async fn call<T>(
    submit: &impl Fn(Request),
    request: impl FnOnce(Reply<T>) -> Request,
) -> Result<T, Error> {
    let (reply, answer) = oneshot::channel();
    submit(request(reply));
    answer.await.map_err(|_| Error::Unavailable)
}
