//! A connection's hold on its session: how it begins, and how it outlives the shard's leader.

use keelmq_protocol::Position;
use serde::{Deserialize, Serialize};

use super::{Desk, Haste, Waiter};
use crate::shard::{Command, SessionCommand, Welcome};
use crate::{
    Change, Connect, Connected, ConnectionId, Delivery, Disconnect, Event, Host, OtherUser, Reply,
    ShardId, Tenure,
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
