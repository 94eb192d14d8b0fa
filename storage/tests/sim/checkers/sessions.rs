//! What CONNACK, SUBACK, UNSUBACK, PUBREC and PUBCOMP promise about a session.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use keelmq_storage::ids::QueueKey;

use super::Verdict;
use crate::history::{History, Moment, Update};

pub fn sessions_last_as_long_as_promised(history: &History) -> Verdict {
    let mut known = BTreeSet::new();
    for (id, connection) in history.connections.iter().enumerate() {
        let Some(accepted) = &connection.accepted else { continue };
        let is_new = accepted.session.is_none_or(|session| known.insert(session));
        ensure!(is_new || accepted.resumed, "connection {id} began a session with an old key");
        ensure!(!(accepted.resumed && connection.clean_start), "connection {id} was not clean");

        let (Some(session), Some(closed)) = (accepted.session, connection.closed) else { continue };
        let mut is_wiped = false;
        for (attempt, later) in history.successors(id).enumerate() {
            is_wiped |= later.clean_start;
            let Some(next) = &later.accepted else { continue };
            let (is_kept, expiry) = (next.session == Some(session), connection.expiry_secs.into());
            let may_be_over = is_wiped || history.longest_secs(closed, next.at) >= expiry;
            ensure!(is_kept || may_be_over, "the session of connection {id} was lost");
            let away = connection.disconnected.filter(|_| attempt == 0);
            let away = away.map(|at| history.times[later.opened].since(history.times[at]));
            let is_over = away.is_some_and(|away| away.as_secs() >= expiry);
            ensure!(!(is_kept && is_over), "the session of connection {id} outlived its expiry");
            break;
        }
    }
    Ok(())
}

pub fn acknowledged_changes_are_resumed(history: &History) -> Verdict {
    for connection in &history.connections {
        let (Some(accepted), Some(session)) = (&connection.accepted, connection.session()) else {
            continue;
        };
        let found = accepted.subscriptions.iter().map(|(key, terms)| (key.clone(), Some(*terms)));
        check(&history.subscriptions, session, connection.opened, found.collect())?;
        let found = accepted.received.iter().map(|packet_id| (*packet_id, true));
        check(&history.claims, session, connection.opened, found.collect())?;
    }
    Ok(())
}

/// Each key holds its last acknowledged value, or one that was submitted after that.
fn check<K: Ord + Debug, V: Copy + Default + PartialEq + Debug>(
    updates: &[Update<K, V>],
    session: QueueKey,
    at: Moment,
    found: BTreeMap<K, V>,
) -> Verdict {
    let mut possible: BTreeMap<&K, Vec<V>> =
        found.keys().map(|key| (key, vec![V::default()])).collect();
    for update in updates.iter().filter(|it| it.session == session && it.submitted < at) {
        let values = possible.entry(&update.key).or_insert_with(|| vec![V::default()]);
        if update.acked.is_some() {
            values.clear();
        }
        values.push(update.value);
    }
    for (key, values) in possible {
        let value = found.get(key).copied().unwrap_or_default();
        ensure!(values.contains(&value), "{session:?} has {key:?} as {value:?}, not {values:?}");
    }
    Ok(())
}
