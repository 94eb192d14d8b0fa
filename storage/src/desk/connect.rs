//! A connection's hold on its session: how it begins, and how it outlives the shard's leader.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::read::Read;
use super::{Desk, Haste, Waiter};
use crate::replica::Query;
use crate::shard::{Command, Name, SessionCommand, Welcome};
use crate::{
    Change, Connect, Connected, ConnectionId, Delivery, Disconnect, Event, Host, OtherUser, Reply,
    ShardId, ShardSet, Tenure,
};

type ConnectReply = Reply<Result<Connected, OtherUser>>;

/// A CONNECT whose outcome is not known yet.
pub(super) struct Connecting {
    connect: Box<Connect>,
    shard: ShardId,
    /// The batch that it was last proposed in.
    batch: u64,
    reply: ConnectReply,
}

pub(crate) struct Outcome {
    reply: ConnectReply,
    result: Result<Connected, OtherUser>,
}

/// How much of its queue a connection has been given.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reader {
    pub(crate) tenure: Tenure,
    pub(crate) next: Position,
}

impl Desk {
    pub(super) fn connect(&mut self, connect: Box<Connect>, reply: ConnectReply) {
        let (connection, shard) = (connect.connection, self.shard_of(connect.client_id.as_bytes()));
        self.connecting.insert(connection, Connecting { connect, shard, batch: 0, reply });
        self.connect_again(connection);
    }

    /// Accepts a client that has nothing to store or wipe. The will of its previous connection
    /// may still be under way.
    pub(crate) fn connect_unrecorded(
        &mut self,
        shard: ShardId,
        reply: ConnectReply,
        host: &mut impl Host,
    ) {
        let outcome = Outcome { reply, result: Ok(Connected::default()) };
        let part = self.begin(Waiter::Connect(Box::new(outcome)));
        self.await_settled(shard, self.applied_batch(shard), part);
        self.finish(part, host);
    }

    pub(crate) fn has_connects_under_way(&self) -> bool {
        !self.connecting.is_empty()
    }

    pub(super) fn connect_again(&mut self, connection: ConnectionId) {
        let Some(mut connecting) = self.connecting.remove(&connection) else { return };
        self.propose(connecting.shard, Command::Connect(connecting.connect.clone()), Haste::Now);
        connecting.batch = self.latest_batch(connecting.shard);
        self.connecting.insert(connection, connecting);
    }

    pub(super) fn on_connected(
        &mut self,
        connection: ConnectionId,
        Welcome { result, awaits_will }: Welcome,
        host: &mut impl Host,
    ) {
        let Some(Connecting { shard, batch, reply, .. }) = self.connecting.remove(&connection)
        else {
            return;
        };
        if let Ok(Connected { tenure: Some(tenure), persistent: true, begun, .. }) = &result
            && !self.is_alone()
        {
            let next = begun.last().map(|last| last.position.next()).unwrap_or_default();
            self.readers.insert(connection, Reader { tenure: *tenure, next });
        }
        let part = self.begin(Waiter::Connect(Box::new(Outcome { reply, result })));
        self.await_applied(shard, batch, part);
        if awaits_will {
            self.await_settled(shard, batch, part);
        }
        self.finish(part, host);
    }

    pub(super) fn welcome(&mut self, Outcome { reply, result }: Outcome) {
        // Nobody else would let go of the session of a connection that has stopped waiting.
        if let Err(Ok(Connected { tenure: Some(tenure), .. })) = reply.send(result) {
            self.readers.remove(&tenure.connection);
            let how = Disconnect { discard_will: true, ..Disconnect::default() };
            let command = Command::Session(tenure, SessionCommand::Change(Change::Disconnect(how)));
            self.propose(tenure.session.shard, command, Haste::Now);
        }
    }

    /// A change of seats is answered once its backlogs have heard of it, and this node has the
    /// routes that followed.
    pub(super) fn change(
        &mut self,
        tenure: Tenure,
        change: Change,
        reply: Reply<()>,
        host: &mut impl Host,
    ) {
        let backlogs = self.backlogs_of(&change);
        match change {
            Change::Disconnect(_) => _ = self.readers.remove(&tenure.connection),
            // A clean session has had no deliveries from the store before.
            Change::Subscribe(_) | Change::Replay(..) if !self.is_alone() => {
                self.readers
                    .entry(tenure.connection)
                    .or_insert(Reader { tenure, next: Position(0) });
            }
            _ => {}
        }
        let (shard, command) = (tenure.session.shard, SessionCommand::Change(change));
        if backlogs.is_empty() {
            return self.propose_for(tenure, command, Waiter::Done(reply));
        }
        self.propose(shard, Command::Session(tenure, command), Haste::Now);
        let answered = self.begin(Waiter::Done(reply));
        let settled =
            self.begin(Waiter::Read(Box::new(Read::Ask(backlogs, Query::Echo, answered))));
        self.await_settled(shard, self.latest_batch(shard), settled);
        self.finish(settled, host);
    }

    fn backlogs_of(&self, change: &Change) -> ShardSet {
        let shard = |name: Name| name.address().shard(self.shards());
        match change {
            Change::Subscribe(list) => {
                list.iter().flat_map(|it| Name::shared(&it.filter)).map(shard).collect()
            }
            Change::Unsubscribe(filters) => {
                filters.iter().flat_map(|it| Name::shared(it)).map(shard).collect()
            }
            Change::Replay(_, replay) => {
                replay.streams.iter().map(|it| shard(Name::stream(it))).collect()
            }
            _ => ShardSet::default(),
        }
    }

    #[inline]
    pub(super) fn deliver(&mut self, to: ConnectionId, delivery: Delivery, host: &mut impl Host) {
        if !self.is_alone() {
            // If the answer to its CONNECT was lost, the next one will list this as begun.
            let Some(reader) = self.readers.get_mut(&to) else { return };
            reader.next = delivery.position.next();
        }
        host.notify(to, Event::Deliver(delivery));
    }

    /// What a new leader of `shard` needs to go on delivering.
    pub fn readers(&self, shard: ShardId) -> Vec<Reader> {
        let of_shard = |reader: &&Reader| reader.tenure.session.shard == shard;
        let mut readers: Vec<Reader> = self.readers.values().filter(of_shard).copied().collect();
        readers.sort_unstable_by_key(|reader| reader.tenure.connection);
        readers
    }

    /// The outcomes of the batches up to `applied` went missing with the previous leader.
    pub(super) fn on_resumed(&mut self, shard: ShardId, applied: u64) {
        let unanswered =
            self.connecting.iter().filter(|(_, it)| it.shard == shard && it.batch <= applied);
        let unanswered: Vec<ConnectionId> = unanswered.map(|(connection, _)| *connection).collect();
        unanswered.into_iter().for_each(|connection| self.connect_again(connection));
    }
}
