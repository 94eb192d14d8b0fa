//! Reads a bridge's dead letters, and sends them again. Only the config knows where they go.

use keelmq_protocol::{DELAY_PREFIX, Position, depth};
use keelmq_session::access::is_reserved;
use keelmq_session::link::{Plan, fingerprint, session_id};
use keelmq_storage::StoreError;
use keelmq_storage::admin::{
    BridgeDeadLetter, BridgeDeadLetters, Finding, Inspection, Intervention, Peek,
};
use keelmq_storage::bridge::{RejectionReason, Resend};
use keelmq_storage::request::Request;

use super::retained::{self, Fingerprint};
use super::statuses::{BridgeStatuses, FetchRetained};
use crate::node::Node;
use crate::rpc;

/// How many are looked at for one commit. Each retained one takes a few reads of the store.
const STEP: usize = 128;

/// Works through the dead letters that are listed at its first step.
pub struct Resending<'a> {
    node: &'a Node,
    statuses: &'a BridgeStatuses,
    plan: &'a Plan,
    selection: Selection,
    from: Position,
    until: Option<Position>,
    pub resent: u64,
    /// Those that have left the list unsent, since their Message Expiry Interval had passed.
    pub expired: u64,
    /// Those that it has looked at, and that are still listed.
    pub left: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Selection {
    All,
    One(Position),
    /// Those that the config now gives another topic than the one that they have failed with.
    Renamed,
}

/// `None` if the bridge has none.
pub async fn read_dead_letters(
    node: &Node,
    name: &str,
    from: Position,
    (limit, max_payload): (usize, usize),
) -> Result<Option<BridgeDeadLetters>, StoreError> {
    let peek = Peek { client_id: session_id(name).into(), from, limit, max_payload };
    let (shard, question) =
        (node.shard_of(&peek.client_id), Box::new(Inspection::BridgeDeadLetters(peek)));
    match node.store.call(|reply| Request::Inspect(shard, question, reply)).await? {
        Finding::BridgeDeadLetters(page) => Ok(page),
        _ => Ok(None),
    }
}

impl<'a> Resending<'a> {
    pub fn new(statuses: &'a BridgeStatuses, plan: &'a Plan, selection: Selection) -> Self {
        let (from, until) = match selection {
            Selection::One(at) => (at, Some(Position(at.0.saturating_add(1)))),
            Selection::All | Selection::Renamed => (Position(0), None),
        };
        let node = &statuses.node;
        Self { node, statuses, plan, selection, from, until, resent: 0, expired: 0, left: 0 }
    }

    /// Returns whether there may be more to do.
    pub async fn step(&mut self) -> Result<bool, StoreError> {
        let Some(page) = self.read().await? else { return Ok(false) };
        let until = *self.until.get_or_insert(page.end);
        let letters = Vec::from_iter(page.letters.iter().filter(|it| it.queued.position < until));
        let Some(last) = letters.last().map(|it| it.queued.position) else { return Ok(false) };
        let (mut chosen, mut expired, now) = (Vec::new(), 0, self.node.store.clock().now());
        let (mut current, mut has_incoming_value) = (Vec::new(), false);
        for letter in &letters {
            let Some(mut resend) = self.choose(letter) else { continue };
            let (at, message) = (letter.queued.position, &letter.queued.excerpt.message);
            if message.parts().has_expired(now) {
                expired += 1;
            } else if letter.is_incoming {
                has_incoming_value |= message.parts().retain;
            } else if message.parts().retain {
                match self.if_current(at).await? {
                    Some(value) => current.push((message.topic(), value)),
                    None => resend = Resend::Outdated(at),
                }
            }
            chosen.push(resend);
        }
        let mut left = letters.len();
        if !chosen.is_empty() {
            let resend = Intervention::Resend(chosen);
            self.node.store.call(|reply| Request::Intervene(page.list, resend, reply)).await?;
            for (topic, value) in current {
                retained::correct(self.node, page.bridge, topic, value).await?;
            }
            if has_incoming_value {
                rpc::ask_all(self.statuses, FetchRetained { bridge: self.plan.name.clone() }).await;
            }
            // A list ends with its last letter, and a later one counts its positions anew.
            let after = self.read().await?.filter(|after| after.list == page.list);
            let stayed = after.iter().flat_map(|it| &it.letters);
            left = stayed.filter(|it| it.queued.position <= last).count();
            if after.is_none() {
                self.until = Some(Position(0));
            }
        }
        self.resent += letters.len().saturating_sub(left + expired) as u64;
        self.expired += expired as u64;
        (self.left, self.from) = (self.left + left as u64, last.next());
        Ok(true)
    }

    async fn read(&self) -> Result<Option<BridgeDeadLetters>, StoreError> {
        read_dead_letters(self.node, &self.plan.name, self.from, (STEP, 0)).await
    }

    /// `None` unless the outgoing letter `at` is what its topic retains.
    async fn if_current(&self, at: Position) -> Result<Option<Fingerprint>, StoreError> {
        let whole = read_dead_letters(self.node, &self.plan.name, at, (1, usize::MAX)).await?;
        match whole.iter().flat_map(|it| &it.letters).find(|it| it.queued.position == at) {
            Some(letter) => retained::if_current(self.node, &letter.queued.excerpt.message).await,
            None => Ok(None),
        }
    }

    /// `None` if it is not selected, or is certain to fail again.
    fn choose(
        &self,
        BridgeDeadLetter { rejection, is_incoming, queued }: &BridgeDeadLetter,
    ) -> Option<Resend> {
        let topics = if *is_incoming { &self.plan.incoming } else { &self.plan.outgoing };
        let topic = topics.translate(queued.excerpt.message.topic())?;
        // Whether an unconfirmed message has arrived is for the operator to say.
        let is_renamed = rejection.destination != Some(fingerprint(&topic))
            && rejection.reason != RejectionReason::Unconfirmed;
        if self.selection == Selection::Renamed && !is_renamed {
            return None;
        }
        if !is_incoming {
            return Some(Resend::Outgoing(queued.position));
        }
        let limits = &self.node.config().limits;
        let size = queued.excerpt.message.parts().size() + queued.excerpt.payload_len;
        let is_valid = rejection.reason != RejectionReason::Malformed
            && size <= limits.max_packet_size as usize
            && depth(&topic) <= limits.max_topic_depth
            && !is_reserved(&topic)
            && !topic.starts_with(DELAY_PREFIX);
        is_valid.then_some(Resend::Incoming(queued.position, topic))
    }
}
