//! Under the `reject` policy, asks the shards whether a publish fits before any of them stores it.
//!
//! Meanwhile its connection's later requests, and all reads, wait in one queue with it, so that they
//! keep their order.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::batcher::Urgency;
use super::pipeline::Pipeline;
use super::waiter::{Verdict, WaitId, Waiter};
use crate::ids::{ConnectionId, ShardSet};
use crate::log::Command;
use crate::query::Query;
use crate::request::Request;
use crate::store::Completion;

#[derive(Default)]
pub(crate) struct Admission {
    /// Whether this node's config wants a publish refused when a queue is full.
    pub(crate) rejects: bool,
    /// With whether each is admitted, once that is known.
    held: VecDeque<(Held, Option<bool>)>,
    /// How many of them each connection has.
    counts: HashMap<ConnectionId, usize>,
    /// How many have left the queue.
    released: u64,
}

pub(crate) enum Held {
    Request(Request),
    /// A flush for another proposer.
    FlushRetained(ShardSet, Completion),
}

impl Admission {
    #[inline]
    pub(super) fn must_hold(&self, request: &Request) -> bool {
        match request {
            // These free space in full queues, so they must not wait behind a publish.
            Request::Progress(..) | Request::DeadLetterOutgoing(..) => false,
            Request::Publish(_) if self.rejects => true,
            _ => !self.held.is_empty() && request.connection().is_none_or(|it| self.holds(it)),
        }
    }

    pub(super) fn holds(&self, connection: ConnectionId) -> bool {
        self.counts.contains_key(&connection)
    }

    pub(super) fn hold(&mut self, pipeline: &mut Pipeline, request: Request) -> WaitId {
        let index = self.released + self.held.len() as u64;
        let wait = pipeline
            .waits
            .begin(Waiter::Verdict(Box::new(Verdict { index, ..Verdict::default() })));
        if let Request::Publish(publish) = &request
            && self.rejects
        {
            for (shard, of_shard) in
                publish.targets.split_by_shard(&publish.message, pipeline.batcher.shards())
            {
                if of_shard.to_subscribers || !of_shard.backlogs.is_empty() {
                    pipeline.ask(shard, Query::full(of_shard), wait);
                }
            }
            if let Some((handle, packet_id)) = publish.claim {
                pipeline.ask(handle.session.shard, Query::Received(handle, packet_id), wait);
            }
        }
        request.connection().into_iter().for_each(|it| *self.counts.entry(it).or_default() += 1);
        self.held.push_back((Held::Request(request), None));
        wait
    }

    pub(super) fn on_verdict(&mut self, pipeline: &mut Pipeline, verdict: Verdict) {
        // A resent QoS 2 publish was accepted the first time. Refusing it now would make the client
        // reuse a packet id that the session still holds.
        let is_admitted = verdict.full.is_empty() || verdict.is_resend;
        for (shard, full) in verdict.full.into_iter().filter(|_| !is_admitted) {
            pipeline.batcher.propose(shard, Command::Rejected(full), Urgency::Linger);
        }
        self.held[(verdict.index - self.released) as usize].1 = Some(is_admitted);
    }

    pub(super) fn hold_flush(&mut self, queues: ShardSet, done: Completion) {
        self.held.push_back((Held::FlushRetained(queues, done), Some(true)));
    }

    /// The first in the queue and whether it is admitted, if that is known.
    pub(super) fn pop_decided(&mut self) -> Option<(Held, bool)> {
        let (held, is_admitted) = self.held.pop_front_if(|(_, it)| it.is_some())?;
        self.released += 1;
        if let Held::Request(request) = &held
            && let Some(Entry::Occupied(mut count)) =
                request.connection().map(|it| self.counts.entry(it))
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        Some((held, is_admitted?))
    }

    pub(super) fn into_requests(self) -> impl Iterator<Item = Request> {
        self.held.into_iter().filter_map(|(held, _)| match held {
            Held::Request(request) => Some(request),
            Held::FlushRetained(..) => None,
        })
    }
}
