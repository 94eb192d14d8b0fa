//! Under the `reject` policy, asks the shards whether a publish fits before any of them stores it.
//!
//! Requests stand in one line meanwhile, so that they keep their order.

use std::collections::VecDeque;

use super::{Desk, Haste, Waiter};
use crate::ids::SessionId;
use crate::replica::{Answer, Query};
use crate::shard::Command;
use crate::{Event, Host, Overflow, Request, ShardId, ShardSet};

#[derive(Default)]
pub(super) struct Line {
    /// With whether it is admitted, once that is known.
    jobs: VecDeque<(Job, Option<bool>)>,
    /// How many have left the line.
    served: u64,
}

enum Job {
    Request(Request),
    FlushRetained(ShardSet, u64),
}

/// What the shards have said of the publish at one place in the line.
#[derive(Default)]
pub(crate) struct Verdict {
    place: u64,
    full: Vec<(ShardId, Vec<SessionId>)>,
    is_resend: bool,
}

impl Desk {
    #[inline]
    pub(super) fn must_stand_in_line(&self, request: &Request) -> bool {
        match request {
            // These are what makes room.
            Request::Progress(..) | Request::SetAside(..) | Request::Declare(..) => false,
            Request::Publish(_) if self.overflow == Overflow::Reject => true,
            _ => !self.line.jobs.is_empty(),
        }
    }

    pub(super) fn stand_in_line(&mut self, request: Request, host: &mut impl Host) {
        let place = self.line.served + self.line.jobs.len() as u64;
        let part = self.begin(Waiter::Verdict(Box::new(Verdict { place, ..Verdict::default() })));
        if let Request::Publish(publish) = &request
            && self.overflow == Overflow::Reject
        {
            for (shard, share) in publish.targets.shares(&publish.message, self.lanes.len()) {
                if share.to_subscribers || !share.backlogs.is_empty() {
                    self.ask(shard, Query::full(share), part);
                }
            }
            if let Some((tenure, packet_id)) = publish.claim {
                self.ask(tenure.session.shard, Query::Received(tenure, packet_id), part);
            }
        }
        self.line.jobs.push_back((Job::Request(request), None));
        self.finish(part, host);
    }

    /// Answers with [`super::Errand::Flushed`] once the retained updates that have been submitted
    /// are applied, and all else for the shards in `queues`.
    pub fn flush_retained(&mut self, queues: ShardSet, token: u64, host: &mut impl Host) {
        self.line.jobs.push_back((Job::FlushRetained(queues, token), Some(true)));
        self.serve_line(host);
    }

    pub(super) fn on_verdict(&mut self, verdict: Verdict, host: &mut impl Host) {
        // A resend's first copy was accepted. A refusal would free a packet id that is taken.
        let is_admitted = verdict.full.is_empty() || verdict.is_resend;
        for (shard, full) in verdict.full.into_iter().filter(|_| !is_admitted) {
            self.propose(shard, Command::Rejected(full), Haste::Linger);
        }
        self.line.jobs[(verdict.place - self.line.served) as usize].1 = Some(is_admitted);
        self.serve_line(host);
    }

    fn serve_line(&mut self, host: &mut impl Host) {
        while let Some(next) = self.line.jobs.pop_front_if(|(_, admitted)| admitted.is_some()) {
            self.line.served += 1;
            match next {
                (Job::Request(Request::Publish(publish)), Some(false)) => {
                    host.notify(publish.receipt.connection, Event::Rejected(publish.receipt));
                }
                (Job::Request(request), _) => self.carry_out(request, host),
                (Job::FlushRetained(queues, token), _) => {
                    let part = self.begin(Waiter::Flushed(token));
                    self.await_retained(queues, part);
                    self.finish(part, host);
                }
            }
        }
    }
}

impl Line {
    pub(super) fn into_requests(self) -> impl Iterator<Item = Request> {
        self.jobs.into_iter().filter_map(|(job, _)| match job {
            Job::Request(request) => Some(request),
            Job::FlushRetained(..) => None,
        })
    }
}

impl Verdict {
    pub(super) fn take(&mut self, shard: ShardId, answer: Answer) {
        match answer {
            Answer::Full(full) if !full.is_empty() => self.full.push((shard, full)),
            Answer::Received(is_resend) => self.is_resend = is_resend,
            _ => {}
        }
    }
}
