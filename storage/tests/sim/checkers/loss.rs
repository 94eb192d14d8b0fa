//! Guarantee 1: what was acknowledged is delivered, or counted as dropped.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{QoS, matches};
use keelmq_storage::drops::{DropCause, Drops};
use keelmq_storage::ids::QueueKey;
use keelmq_storage::message::Message;

use super::{Verdict, wills};
use crate::client::client_id;
use crate::history::{History, Moment};
use crate::label::Label;

/// For each session, and under `None` for the group, what it is owed and whether that can expire.
type Debts = BTreeMap<Option<QueueKey>, BTreeMap<usize, bool>>;

pub fn nothing_acknowledged_is_lost_uncounted(history: &History) -> Verdict {
    let mut debts = debts(history);
    for (session, _, received) in history.received() {
        if received.handed_over && !received.is_leased() {
            let creditor = (!received.is_shared()).then_some(session);
            debts.entry(creditor).or_default().remove(&Label::of(&received.message).message);
        }
    }
    // The counts of the group, and of a session that has ended, are only in the totals.
    let audit = history.last_audit();
    let mut rest = Allowance::of(&audit.totals.drops);
    for connection in history.connections.iter().filter(|it| it.closed.is_none()) {
        let Some(session) = connection.session() else { continue };
        let drops = audit.reports[connection.client].as_ref().map(|report| &report.drops);
        let allowance = Allowance::of(drops.ok_or("a connected session has no report")?);
        let lost = debts.remove(&Some(session)).unwrap_or_default();
        ensure!(allowance.covers(lost.values()), "{session:?} lost {lost:?}, counting {drops:?}");
        rest.any = rest.any.saturating_sub(allowance.any);
        rest.expired = rest.expired.saturating_sub(allowance.expired);
    }
    let lost = debts.values().flat_map(BTreeMap::values);
    ensure!(rest.covers(lost), "ended sessions lost {debts:?}, counting {rest:?}");
    Ok(())
}

/// How many losses the drop counts explain.
#[derive(Debug)]
struct Allowance {
    any: u64,
    expired: u64,
}

impl Allowance {
    fn of(drops: &Drops) -> Self {
        let sum = |causes: &[DropCause]| {
            drops.iter().filter(|(cause, _)| causes.contains(cause)).map(|(_, count)| count).sum()
        };
        let any = sum(&[DropCause::Overflow, DropCause::SessionEnded]);
        Self { any, expired: sum(&[DropCause::Expired]) }
    }

    fn covers<'a>(&self, can_expire: impl Iterator<Item = &'a bool>) -> bool {
        let (expiring, lasting): (Vec<bool>, Vec<bool>) = can_expire.partition(|it| **it);
        let unexplained = (expiring.len() as u64).saturating_sub(self.expired);
        lasting.len() as u64 + unexplained <= self.any
    }
}

/// Only what is certainly owed: a doubt about a session or a subscription cancels the debt.
fn debts(history: &History) -> Debts {
    let (audience, mut debts) = (Audience::of(history), Debts::new());
    let mut first_submitted = BTreeMap::new();
    for publish in &history.publishes {
        let id = Label::of(&publish.message).message;
        let from = *first_submitted.entry(id).or_insert(publish.submitted);
        let Some(acked) = publish.acked else { continue };
        let can_expire = publish.message.parts().expires_at.is_some();
        for session in audience.subscribers(&publish.message, from, acked) {
            debts.entry(Some(session)).or_default().insert(id, can_expire);
        }
        // Which copy of a QoS 2 message took effect, and so where it was routed, is unknown.
        if !publish.backlogs.is_empty() && (!publish.claimed || from == publish.submitted) {
            debts.entry(None).or_default().insert(id, can_expire);
        }
    }
    for (connection, will) in wills::certainly_published(history) {
        let debt = Label::of(&will.message).message;
        let end = history.last_audit().at;
        for session in audience.subscribers(&will.message, connection.opened, end) {
            debts.entry(Some(session)).or_default().insert(debt, will.expiry_secs.is_some());
        }
    }
    debts
}

struct Audience<'a> {
    history: &'a History,
    /// Each session's client, and the last moment at which it certainly existed.
    sessions: BTreeMap<QueueKey, (String, Moment)>,
    /// For each change of a subscription, when the next change to it was submitted.
    replaced: Vec<Moment>,
}

impl<'a> Audience<'a> {
    fn of(history: &'a History) -> Self {
        let sessions = history.connections.iter().filter_map(|it| {
            Some((it.session()?, (client_id(it.client), it.closed.unwrap_or(Moment::MAX))))
        });
        let changes = &history.subscriptions;
        let replaced = changes.iter().enumerate().map(|(index, change)| {
            let mut later = changes[index + 1..].iter();
            let next = later.find(|it| it.session == change.session && it.key == change.key);
            next.map_or(Moment::MAX, |next| next.submitted)
        });
        Self { history, sessions: sessions.collect(), replaced: replaced.collect() }
    }

    fn lives(&self, session: QueueKey, at: Moment) -> bool {
        at < self.sessions[&session].1
    }

    /// The sessions that subscribed to `message` at QoS 1 or 2 for all of `from..=to`.
    fn subscribers(&self, message: &Message, from: Moment, to: Moment) -> BTreeSet<QueueKey> {
        let (parts, changes) = (message.parts(), self.history.subscriptions.iter());
        let standing = changes.zip(&self.replaced).filter(|(change, replaced)| {
            change.acked.is_some_and(|at| at < from) && to < **replaced
        });
        let matching = standing.filter_map(|(change, _)| {
            let options = change.value?.options;
            let is_own = self.sessions[&change.session].0.as_bytes() == parts.publisher;
            let is_owed = options.qos.min(parts.qos) > QoS::AtMostOnce
                && !(options.no_local && is_own)
                && matches(&change.key, message.topic());
            is_owed.then_some(change.session)
        });
        matching.filter(|session| self.lives(*session, to)).collect()
    }
}
