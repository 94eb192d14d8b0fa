//! Fills an empty data folder with the sessions and messages of another broker.
//!
//! The shards are changed directly, and written as checkpoints whenever enough has changed. So
//! memory holds the sessions and their subscriptions, as a broker's does, and few of the messages.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelmq_protocol::{Grant, PacketId};

use crate::bridge::Bridge;
use crate::directory::{self, Actor, Change, Order, OrderId, Row};
use crate::disk::{Durability, Retry};
use crate::error::StoreError;
use crate::folder::{self, DataDir, DataDirError, Staging};
use crate::identity::Identity;
use crate::ids::{QueueKey, ShardId};
use crate::message::Message;
use crate::session::{Delivery, Subscription, Will};
use crate::shard::{Layers, NoEffects, Shard, begin_entry, end_entry, finish_entry, import};
use crate::store::{Storage, clock_record};
use crate::time::{ClockReading, Timestamp};

/// The memory that the changes of all shards may take before they are written.
const BATCH_BYTES: usize = 16 << 20;

/// Dropping it unfinished leaves the folder as it was.
pub struct Import {
    shards: Vec<Shard>,
    /// Of the changes that have not been written.
    weight: usize,
    date: Timestamp,
    storage: Storage,
    staging: Staging,
}

/// A persistent session whose client is away.
pub struct NewSession {
    pub client_id: Arc<str>,
    pub identity: Identity,
    /// From the date of the import. `u32::MAX` is never.
    pub expiry_secs: u32,
    pub bridge: Option<Bridge>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Folder(#[from] folder::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Import {
    /// `name` is as in [`DataDir::open`]. The broker's clock starts at `date`, so a message's expiry
    /// time is a date too.
    pub fn begin(
        path: &Path,
        name: Option<&str>,
        shards: u8,
        date: Timestamp,
    ) -> Result<Self, Error> {
        let staging = Staging::begin(path)?;
        let dir = DataDir::open(&staging.folder(), name, shards)?;
        let storage = Storage::of(folder::open(dir, None, Durability::Fsync)?, Retry::never());
        let mut shards =
            Vec::from_iter(ShardId::all(shards).map(|id| Shard::blank(id, storage.disk.clone())));
        // All of it counts as the log's first entry, so that a cluster copies it to the other nodes.
        for shard in &mut shards {
            begin_entry(shard, date, &mut NoEffects)?;
        }
        Ok(Self { shards, weight: 0, date, storage, staging })
    }

    /// A place for a file that is deleted at the end of the import.
    pub fn scratch_file(&self) -> PathBuf {
        self.staging.folder().join("scratch")
    }

    pub fn find(&self, client_id: &str) -> Option<QueueKey> {
        let shard = self.shard_of(client_id.as_bytes());
        let (id, _) = self.shards[shard.index()].sessions.find(client_id)?;
        Some(QueueKey { shard, id })
    }

    /// No session may have its client id yet.
    pub fn add_session(&mut self, session: NewSession) -> Result<QueueKey, Error> {
        let shard = self.shard_of(session.client_id.as_bytes());
        let id = self.change(shard, |shard| Ok(import::add_session(shard, session)))?;
        Ok(QueueKey { shard, id })
    }

    /// Its filter must be valid. A group is joined at once, and not through the outbox, so that it
    /// gets what is [published](Self::publish) when the broker starts.
    pub fn subscribe(
        &mut self,
        session: QueueKey,
        subscription: Subscription,
    ) -> Result<(), Error> {
        let joins = self.change(session.shard, |shard| {
            Ok(import::subscribe(shard, session.id, subscription))
        })?;
        joins.into_iter().try_for_each(|(to, messages)| {
            self.change(to.shard(self.shards.len()), |shard| import::receive(shard, messages))
        })
    }

    /// Adds a delivery that the client may know by the packet id of its position. These must come
    /// first in a session, in order of position, and with no packet id twice.
    pub fn add_begun(&mut self, session: QueueKey, delivery: Delivery) -> Result<(), Error> {
        let hole_bytes =
            self.change(session.shard, |shard| import::add_begun(shard, session.id, delivery))?;
        self.weight += hole_bytes;
        Ok(())
    }

    pub fn enqueue(
        &mut self,
        session: QueueKey,
        message: Message,
        grant: Grant,
    ) -> Result<(), Error> {
        self.change(session.shard, |shard| import::enqueue(shard, session.id, message, grant))
    }

    /// Adds the id of a QoS 2 publish that awaits its PUBREL. If it `is_stale`, the client may have
    /// finished with it since the other broker stored it.
    pub fn add_received(&mut self, session: QueueKey, id: PacketId, is_stale: bool) {
        import::add_received(&mut self.shards[session.shard.index()], session.id, id, is_stale);
    }

    /// Its delay counts from the date of the import.
    pub fn set_will(&mut self, session: QueueKey, will: Will) -> Result<(), Error> {
        self.change(session.shard, |shard| {
            import::set_will(shard, session.id, will);
            Ok(())
        })
    }

    /// The message is published when the broker starts.
    pub fn publish(&mut self, message: Message) -> Result<(), Error> {
        let shard = self.shard_of(message.parts().publisher);
        self.weight += message.as_stored().len();
        self.change(shard, |shard| {
            import::publish(shard, message);
            Ok(())
        })
    }

    pub fn retain(&mut self, message: &Message) -> Result<(), Error> {
        let shard = self.shard_of(message.parts().topic);
        self.change(shard, |shard| shard.retained.update(&mut shard.context, message))
    }

    /// Stores users and roles, once. The rows are well-formed, no name is there twice, and every role
    /// of a user is among them. Returns the version of the catalog.
    pub fn fill_directory(&mut self, rows: Vec<Row>) -> Result<u64, Error> {
        let (all, users) =
            (rows.len(), rows.iter().filter(|it| matches!(it, Row::User(..))).count());
        for row in rows {
            self.change(directory::SHARD, |shard| {
                import::add_row(shard, row);
                Ok(())
            })?;
        }
        let change = Change::Record {
            tenant: None,
            action: "user.import".into(),
            target: format!("{users} users"),
            detail: format!("into a new data folder, with {} roles", all - users),
        };
        let order = Order { id: OrderId(0), actor: Actor::default(), date: self.date, change };
        self.change(directory::SHARD, |shard| import::record(shard, order))
    }

    pub fn finish(mut self) -> Result<(), Error> {
        for shard in &mut self.shards {
            finish_entry(shard, &mut NoEffects)?;
            end_entry(shard);
        }
        self.write()?;
        let Self { shards, storage, staging, date, .. } = self;
        storage.journal.append([clock_record(ClockReading { now: date, wall: date })]);
        let closed = storage.close();
        drop((shards, storage));
        closed?;
        Ok(staging.finish()?)
    }

    fn shard_of(&self, name: &[u8]) -> ShardId {
        ShardId::of(name, self.shards.len())
    }

    fn change<T>(
        &mut self,
        shard: ShardId,
        change: impl FnOnce(&mut Shard) -> Result<T, StoreError>,
    ) -> Result<T, Error> {
        let shard = &mut self.shards[shard.index()];
        let before = shard.context.tables.weight;
        let result = change(shard)?;
        self.weight += shard.context.tables.weight.saturating_sub(before);
        if self.weight >= BATCH_BYTES {
            self.write()?;
        }
        Ok(result)
    }

    fn write(&mut self) -> Result<(), StoreError> {
        let mut writes = Vec::new();
        self.shards.iter_mut().for_each(|shard| shard.checkpoint(&mut writes));
        Layers::sort(&mut writes);
        self.weight = 0;
        self.storage.checkpoints.submit_writes(writes);
        self.storage.checkpoints.flush()
    }
}
