//! What is acknowledged reaches every subscription that had its SUBACK before, or is counted as
//! dropped for a reason that the operator has chosen.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::{QoS, matches};
use keelmq_storage::drops::{DropCause, Drops};

use super::Verdict;
use super::promises::{promises, standing};
use crate::history::{History, Moment, SessionKey, Way};
use crate::topics::{BRIDGED_IN, BRIDGED_OUT, GROUP_ID};

/// For each session, and under `None` for the group: the messages that it must get, and whether each
/// can expire.
type Missing = BTreeMap<Option<SessionKey>, BTreeMap<usize, bool>>;

/// How many losses the counts of drops explain.
#[derive(Debug)]
struct Allowance {
    any: u64,
    expired: u64,
}

pub(super) fn nothing_acknowledged_is_lost_uncounted(history: &History) -> Verdict {
    let mut missing = promised(history);
    for (session, _, received) in
        history.received().filter(|it| it.2.is_handed_over && !it.2.is_retained)
    {
        // A job is also done with once it is a dead letter.
        let receiver = match received.way() {
            Way::Ordinary => Some(session),
            Way::Job | Way::DeadLetter => None,
            Way::Replayed(_) => continue,
        };
        missing.entry(receiver).or_default().remove(&received.label.message);
    }
    // The counts of the group, and of a session that has ended, are only in the totals.
    let audit = history.last_audit();
    let mut rest = Allowance::of(&audit.totals.drops);
    for (id, connection) in history.connections.iter().enumerate() {
        let is_last = !connection.is_upstream && history.successors(id).next().is_none();
        let Some(session) = connection.session().filter(|_| is_last) else { continue };
        let report = audit.reports[connection.client].as_ref();
        let drops = &report.ok_or("a connected session has no report")?.drops;
        let (allowance, lost) =
            (Allowance::of(drops), missing.remove(&Some(session)).unwrap_or_default());
        ensure!(allowance.covers(lost.values()), "{session:?} lost {lost:?}, counting {drops:?}");
        rest.any = rest.any.saturating_sub(allowance.any);
        rest.expired = rest.expired.saturating_sub(allowance.expired);
    }
    missing.retain(|_, lost| !lost.is_empty());
    let lost = missing.values().flat_map(BTreeMap::values);
    ensure!(rest.covers(lost), "the group and ended sessions lost {missing:?}, counting {rest:?}");
    Ok(())
}

/// The subscriber's node has the message by the time of its acknowledgement, or has no lease. So a
/// PINGREQ that is sent after that is answered after the message, or not at all.
pub(super) fn a_clean_subscription_gets_what_follows_its_suback(history: &History) -> Verdict {
    let promises = promises(history);
    for standing in standing(history, None).iter().filter(|it| it.connection.session().is_none()) {
        let live = standing.connection.direct.iter().filter(|it| !it.is_retained);
        let received = BTreeSet::from_iter(live.map(|it| it.label.message));
        let alive = standing.connection.alive_at_drain.unwrap_or(standing.connection.alive);
        for promise in promises.iter().filter(|it| it.to < alive) {
            let is_due = standing.covers(promise, history) && promise.draft.expiry_secs.is_none();
            let (id, label) = (standing.id, promise.label);
            ensure!(
                !is_due || received.contains(&label.message),
                "connection {id} missed {label:?}"
            );
        }
    }
    Ok(())
}

/// That each message arrives once and in order is judged as for any other.
pub(super) fn what_a_bridge_carries_arrives(history: &History) -> Verdict {
    let standing = standing(history, None);
    let handed_over =
        history.received().filter(|it| it.2.is_handed_over && it.2.way() == Way::Ordinary);
    let arrived =
        BTreeSet::from_iter(handed_over.map(|(session, _, it)| (session, it.label.message)));
    for promise in promises(history) {
        let (topic, label) = (&*promise.draft.topic, promise.label);
        let far_side = standing.iter().filter(|it| {
            topic == if it.connection.is_upstream { BRIDGED_OUT } else { BRIDGED_IN }
                && (it.from < promise.from && it.until == Moment::MAX && matches(it.filter, topic))
        });
        for session in far_side.filter_map(|it| it.connection.session()) {
            ensure!(
                arrived.contains(&(session, label.message)),
                "{label:?} has not crossed to {session:?}"
            );
        }
    }
    Ok(())
}

fn promised(history: &History) -> Missing {
    let (subscribers, members) = (standing(history, None), standing(history, Some(GROUP_ID)));
    let mut promised = Missing::new();
    for promise in promises(history).iter().filter(|it| it.draft.qos > QoS::AtMostOnce) {
        let covering =
            subscribers.iter().filter(|it| it.covers(promise, history) && it.queues(promise.draft));
        let sessions = covering.filter_map(|it| it.connection.session()).map(Some);
        let has_member =
            members.iter().any(|it| it.spans(promise, history) && it.until == Moment::MAX);
        let group = (has_member && matches("#", &promise.draft.topic)).then_some(None);
        for receiver in sessions.chain(group) {
            let can_expire = promise.draft.expiry_secs.is_some();
            promised.entry(receiver).or_default().insert(promise.label.message, can_expire);
        }
    }
    promised
}

impl Allowance {
    fn of(drops: &Drops) -> Self {
        let any = drops.of(DropCause::Overflow) + drops.of(DropCause::SessionEnded);
        Self { any, expired: drops.of(DropCause::Expired) }
    }

    fn covers<'a>(&self, can_expire: impl Iterator<Item = &'a bool>) -> bool {
        let (expiring, lasting): (Vec<bool>, Vec<bool>) = can_expire.partition(|it| **it);
        let unexplained = (expiring.len() as u64).saturating_sub(self.expired);
        lasting.len() as u64 + unexplained <= self.any
    }
}
