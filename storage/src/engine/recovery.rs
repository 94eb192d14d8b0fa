//! Starts the engine from what a clean stop, a crash or a power cut left on disk.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Batch, Engine, Haste, Lane, Outside, Settings, commit};
use crate::disk::{Disk, Family};
use crate::format::{CLOCK_KEY, decode};
use crate::log::{self, Proposals};
use crate::shard::{Command, Effects, Shard};
use crate::{
    Connected, ConnectionId, Delivery, Host, OtherUser, Reading, Request, RouteChange, ShardId,
    StoreError, Timestamp,
};

impl<H: Host> Engine<H> {
    /// Recovers every shard and announces its routes. When this returns, the wills of the
    /// connections that a crash cut off are stored, unless they have a delay.
    ///
    /// `wall` is the date in milliseconds. The returned reading is where the broker's clock resumes.
    pub fn open(
        disk: Arc<dyn Disk>,
        settings: Settings,
        mut host: H,
        wall: Timestamp,
    ) -> Result<(Self, Reading), StoreError> {
        let stored = disk.get(Family::Meta, CLOCK_KEY)?;
        let stored: Option<Reading> =
            stored.map(|value| decode(Family::Meta, &value)).transpose()?;
        let time = stored.unwrap_or_default().resume(wall);
        let lanes = (0..settings.shards)
            .map(|id| recover(ShardId(id), &disk, settings, &mut Replay(&mut host)))
            .collect::<Result<_, _>>()?;
        let mut engine = Self {
            disk,
            durability: settings.durability,
            lanes,
            outside: Outside { host, connecting: HashMap::default(), connected: Vec::new() },
            batch: Batch::default(),
            last_commit: time,
            now: time.now,
            next_upkeep: time.now,
            next_checkpoint: None,
        };
        engine.submit(Request::SetQuota(settings.quota), time.now)?;
        for id in engine.shard_ids() {
            if engine.shard(id).has_connections() {
                engine.propose(id, Command::Restart, Haste::Now);
            } else if engine.shard(id).deadline().is_some_and(|at| at <= time.now) {
                engine.propose(id, Command::Tick, Haste::Now);
            }
        }
        // Forwarding delivers, so it waits until no session names a connection of the last run.
        engine.hurry();
        engine.settle(time)?;
        Ok((engine, time))
    }
}

fn recover(
    id: ShardId,
    disk: &Arc<dyn Disk>,
    settings: Settings,
    effects: &mut impl Effects,
) -> Result<Lane, StoreError> {
    let mut shard = Shard::load(id, disk.clone(), effects)?;
    loop {
        let entries = log::read_after(&**disk, id, shard.applied())?;
        if entries.is_empty() {
            break;
        }
        for entry in entries {
            commit::apply(&mut shard, entry, &**disk, settings.durability, effects)?;
        }
    }
    shard.reset_statistics();
    let forwarded_to = vec![0; settings.shards.into()];
    Ok(Lane { shard, proposals: Proposals::default(), forwarded: 0, forwarded_to })
}

/// The connections that a replayed log speaks of are gone. Only its routes still matter.
struct Replay<'a, H>(&'a mut H);

impl<H: Host> Effects for Replay<'_, H> {
    fn deliver(&mut self, _: ConnectionId, _: Delivery) {}

    fn connected(&mut self, _: ConnectionId, _: Result<Connected, OtherUser>) {}

    fn deposed(&mut self, _: ConnectionId) {}

    fn route(&mut self, change: RouteChange<'_>) {
        self.0.route(change);
    }
}
