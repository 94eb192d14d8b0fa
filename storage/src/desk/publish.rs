//! Splits a publish, or a parcel from an outbox, into the shares of the shards and nodes.

use super::{Desk, Errand, Haste, Part, Waiter};
use crate::shard::{Address, Command, Note, Parcel, SessionCommand, Stamp};
use crate::{Host, Message, Publish, ShardId, Targets};

impl Desk {
    #[inline]
    pub(super) fn publish(&mut self, publish: Publish, host: &mut impl Host) {
        let Publish { message, mut targets, claim, receipt } = publish;
        let haste = if receipt.ticket.is_some() { Haste::Now } else { Haste::Linger };
        let part = self.begin(Waiter::Receipt(receipt));
        if let Some((tenure, packet_id)) = claim {
            let retained = targets.retain.then(|| message.clone());
            let parcel = (!targets.is_empty()).then(|| Parcel::routed(message, targets));
            let command = Command::Session(tenure, SessionCommand::Receive(packet_id, parcel));
            self.post(tenure.session.shard, command, retained.as_ref(), haste, part);
            return self.finish(part, host);
        }
        if targets.retain && self.must_detour(&message) {
            targets.retain = false;
            let update = Targets { retain: true, ..Targets::default() };
            let command = Command::Post(Parcel::routed(message.clone(), update));
            self.post(self.shard_of(message.parts().origin), command, Some(&message), haste, part);
        }
        self.send(&message, targets, haste, part, |_| None);
        self.finish(part, host);
    }

    /// Sends a parcel of an outbox on. `stamp` places it in the stream to a shard.
    pub(crate) fn forward(
        &mut self,
        message: &Message,
        targets: Targets,
        part: Part,
        mut stamp: impl FnMut(ShardId) -> Stamp,
    ) {
        self.send(message, targets, Haste::Now, part, |shard| Some(stamp(shard)));
    }

    pub(crate) fn forward_notes(
        &mut self,
        to: Address,
        notes: Vec<Note>,
        part: Part,
        stamp: impl FnOnce(ShardId) -> Stamp,
    ) {
        let shard = to.shard(self.shards());
        self.propose(shard, Command::Notes(stamp(shard), notes), Haste::Now);
        self.await_applied(shard, self.latest_batch(shard), part);
    }

    #[inline]
    fn send(
        &mut self,
        message: &Message,
        targets: Targets,
        haste: Haste,
        part: Part,
        mut stamp: impl FnMut(ShardId) -> Option<Stamp>,
    ) {
        for (shard, share) in targets.shares(message, self.lanes.len()) {
            let retains = share.retain;
            let command = match stamp(shard) {
                Some(stamp) => Command::Forward(stamp, share),
                None => Command::Store(share),
            };
            self.propose(shard, command, haste);
            let batch = self.latest_batch(shard);
            if retains {
                self.note_retained(shard);
            }
            self.await_applied(shard, batch, part);
        }
        for relay in targets.relays {
            let part = self.extend(part);
            self.errands.push_back(Errand::Relay(message.clone(), relay, part));
        }
    }

    /// Proposes a command that posts to the outbox of `shard`. `retained` is its retained update.
    #[inline]
    fn post(
        &mut self,
        shard: ShardId,
        command: Command,
        retained: Option<&Message>,
        haste: Haste,
        part: Part,
    ) {
        self.propose(shard, command, haste);
        let batch = self.latest_batch(shard);
        if let Some(message) = retained {
            self.note_retained(shard);
            if self.is_alone() {
                self.detours.insert(message.parts().origin.into(), (shard, batch));
            }
        }
        self.await_settled(shard, batch, part);
    }

    /// The last command for `shard` has a retained update whose recipients are chosen. A later
    /// subscriber has to read it, so reads wait for it.
    #[inline]
    pub(crate) fn note_retained(&mut self, shard: ShardId) {
        self.lanes[shard.index()].last_retained = self.latest_batch(shard);
    }

    /// One client id's retained updates apply in order, and its QoS 2 messages and its will pass
    /// through its shard's outbox. In a cluster, another way could be faster or slower than that.
    fn must_detour(&self, message: &Message) -> bool {
        !self.is_alone() || self.detours.contains_key(message.parts().origin)
    }
}
