//! Turns requests into commands, and answers them when their time has come.

use super::{ConnectReply, Engine, Haste, Waiter};
use crate::shard::{Command, Gathered, Parcel, SessionCommand, Share};
use crate::{
    Connect, Connected, Event, Host, Overflow, Publish, Request, RetainedCursor, RetainedPage,
    RetainedQuery, ShardId, StoreError, Tenure, Timestamp, Totals,
};

impl<H: Host> Engine<H> {
    /// Adds a request to the next commit. Call [`Self::step`] after a run of these.
    pub fn submit(&mut self, request: Request, now: Timestamp) -> Result<(), StoreError> {
        self.now = now;
        match request {
            Request::Publish(publish) => self.publish(publish),
            Request::Complete(tenure, packet_id, receipt) => {
                self.propose_to(tenure, SessionCommand::Complete(packet_id), Haste::Now);
                self.batch.waiters.push(Waiter::Receipt(receipt));
            }
            Request::Progress(tenure, connection, progress) => {
                let released = progress.released.len();
                if released > 0 {
                    self.batch.waiters.push(Waiter::Released(connection, released));
                }
                let awaited = released > 0 || self.shard(tenure.session.shard).has_waiting(tenure);
                let haste = if awaited { Haste::Now } else { Haste::Linger };
                self.propose_to(tenure, SessionCommand::Progress(*progress), haste);
            }
            Request::Connect(connect, reply) => self.connect(connect, reply)?,
            Request::Change(tenure, change, reply) => {
                self.propose_to(tenure, SessionCommand::Change(change), Haste::Now);
                self.batch.waiters.push(Waiter::Done(reply));
            }
            Request::ReadRetained(query, reply) => self.read(Waiter::Retained(query, reply))?,
            Request::ReadSession(client_id, reply) => {
                self.read(Waiter::Session(client_id, reply))?
            }
            Request::ReadTotals(reply) => self.read(Waiter::Totals(reply))?,
            Request::SetQuota(quota) => {
                // A commit that is due may hold another quota.
                let is_pending = self.batch.due.is_some();
                for id in self.shard_ids() {
                    if is_pending || self.shard(id).quota() != quota {
                        self.propose(id, Command::SetQuota(quota), Haste::Now);
                    }
                }
            }
        }
        Ok(())
    }

    fn publish(&mut self, publish: Publish) {
        if self.lanes[0].shard.quota().overflow == Overflow::Reject && self.reject(&publish) {
            self.outside.host.notify(publish.receipt.connection, Event::Rejected(publish.receipt));
            return;
        }
        let Publish { message, targets, claim, receipt } = publish;
        let haste = if receipt.ticket.is_some() { Haste::Now } else { Haste::Linger };
        let origin = message.parts().origin;
        if let Some((tenure, packet_id)) = claim {
            self.batch.detoured.extend(targets.retain.then(|| origin.into()));
            let targets = Some(targets).filter(|targets| !targets.is_empty());
            let parcel = targets.map(|targets| Parcel::routed(message, targets));
            self.propose_to(tenure, SessionCommand::Receive(packet_id, parcel), haste);
            self.batch.thorough_waiters.push(Waiter::Receipt(receipt));
            return;
        }
        if self.batch.detoured.contains(origin) && !targets.is_empty() {
            let shard = ShardId::of(origin, self.lanes.len());
            self.propose(shard, Command::Post(Parcel::routed(message, targets)), haste);
            self.batch.thorough_waiters.push(Waiter::Receipt(receipt));
            return;
        }
        for (shard, share) in targets.shares(&message, self.lanes.len()) {
            let share = self.screen(shard, share);
            self.propose(shard, Command::Store(share), haste);
        }
        if targets.is_empty() {
            self.outside.host.notify(receipt.connection, Event::Committed(receipt));
        } else {
            self.batch.waiters.push(Waiter::Receipt(receipt));
        }
    }

    /// Keeps `share` out of the queues of the sessions that may not read it.
    #[inline]
    pub(super) fn screen(&mut self, shard: ShardId, mut share: Share) -> Share {
        let host = &mut self.outside.host;
        if share.to_subscribers && host.restricts_reading() {
            let message = share.message.clone();
            let topic = message.topic();
            let shard = &mut self.lanes[shard.index()].shard;
            shard.screen(&mut share, |id, identity| host.may_read(id, identity, topic));
        }
        share
    }

    /// Whether a session that is owed `publish` is full. Each such session counts the refusal.
    fn reject(&mut self, publish: &Publish) -> bool {
        let is_resend =
            |(tenure, id): (Tenure, _)| self.shard(tenure.session.shard).has_received(tenure, id);
        // Its first copy was accepted, and a refusal would make the client reuse a taken packet id.
        if publish.claim.is_some_and(is_resend) {
            return false;
        }
        let mut rejected = false;
        for (shard, share) in publish.targets.shares(&publish.message, self.lanes.len()) {
            let share = self.screen(shard, share);
            let full = self.shard(shard).full_sessions(&share);
            if !full.is_empty() {
                self.propose(shard, Command::Rejected(full), Haste::Linger);
                rejected = true;
            }
        }
        rejected
    }

    fn connect(&mut self, connect: Box<Connect>, reply: ConnectReply) -> Result<(), StoreError> {
        let shard = self.shard_of(&connect.client_id);
        let may_be_known = shard.knows(&connect.client_id) || !self.outside.connecting.is_empty();
        if connect.needs_record() || may_be_known {
            self.outside.connecting.insert(connect.connection, reply);
            self.propose(
                self.shard_of(&connect.client_id).id(),
                Command::Connect(connect),
                Haste::Now,
            );
            return Ok(());
        }
        // Nothing to store or wipe, but the will of the previous connection may still be under way.
        let waiter = Waiter::Connect(reply, Box::new(Ok(Connected::default())));
        if self.batch.confirmations.is_empty() {
            return self.answer(waiter);
        }
        self.batch.waiters.push(waiter);
        Ok(())
    }

    fn read(&mut self, waiter: Waiter) -> Result<(), StoreError> {
        if self.batch.due.is_none() {
            return self.answer(waiter);
        }
        self.batch.thorough_waiters.push(waiter);
        self.hurry();
        Ok(())
    }

    fn propose_to(&mut self, tenure: Tenure, command: SessionCommand, haste: Haste) {
        self.propose(tenure.session.shard, Command::Session(tenure, command), haste);
    }

    /// A reply whose receiver has gone is dropped.
    #[inline]
    pub(super) fn answer(&mut self, waiter: Waiter) -> Result<(), StoreError> {
        let host = &mut self.outside.host;
        match waiter {
            Waiter::Receipt(receipt) => host.notify(receipt.connection, Event::Committed(receipt)),
            Waiter::Released(connection, count) => host.notify(connection, Event::Released(count)),
            Waiter::Done(reply) => _ = reply.send(()),
            Waiter::Connect(reply, outcome) => _ = reply.send(*outcome),
            Waiter::Retained(query, reply) => _ = reply.send(self.read_retained(*query)?),
            Waiter::Session(id, reply) => _ = reply.send(self.shard_of(&id).report(&id, self.now)?),
            Waiter::Totals(reply) => {
                let mut totals = Totals::default();
                self.lanes.iter().for_each(|lane| lane.shard.add_totals(&mut totals));
                _ = reply.send(totals);
            }
        }
        Ok(())
    }

    fn read_retained(&self, query: RetainedQuery) -> Result<RetainedPage, StoreError> {
        let RetainedQuery { pattern, cursor, reader } = query;
        let only = (!pattern.contains(['+', '#'])).then(|| self.shard_of(&pattern).id());
        let wanted = |id: &ShardId| *id >= cursor.shard && only.is_none_or(|only| only == *id);
        let (mut page, mut next) = (Gathered::default(), None);
        for shard in self.shard_ids().filter(wanted) {
            // Keys start with their shard, so the cursor lies before all keys of later shards.
            let rest =
                self.shard(shard).gather_retained(&pattern, &cursor.from, self.now, &mut page)?;
            next = rest.map(|from| RetainedCursor { shard, from });
            if next.is_some() {
                break;
            }
        }
        let read_at = reader.map(|tenure| self.shard(tenure.session.shard).queue_end(tenure));
        Ok(RetainedPage { messages: page.messages, next, read_at: read_at.unwrap_or_default() })
    }
}
