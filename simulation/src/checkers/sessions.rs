//! What CONNACK, SUBACK, UNSUBACK, PUBREC and PUBCOMP promise about a session.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use super::Verdict;
use super::promises::{secs_away, unordered_before};
use crate::history::{Connection, History, Update};

pub(super) fn sessions_last_as_long_as_promised(history: &History) -> Verdict {
    let mut known = BTreeSet::new();
    for (id, connection) in history.connections.iter().enumerate() {
        let Some(grant) = connection.granted.as_ref().filter(|_| connection.accepted.is_some())
        else {
            continue;
        };
        ensure!(!(grant.resumed && connection.clean_start), "connection {id} was not clean");
        let Some(session) = grant.session else { continue };
        ensure!(
            known.insert(session) || grant.resumed,
            "connection {id} began a session with an old key"
        );

        let mut may_be_wiped = unordered_before(history, id).any(|earlier| earlier.clean_start);
        for later in history.successors(id) {
            may_be_wiped |= later.clean_start;
            let Some(next) = later.granted.as_ref().filter(|_| later.accepted.is_some()) else {
                continue;
            };
            let (is_kept, expiry) =
                (next.session == Some(session), u64::from(connection.expiry_secs));
            let may_be_over =
                may_be_wiped || history.longest_secs(connection.alive, next.at) >= expiry;
            ensure!(is_kept || may_be_over, "the session of connection {id} was lost");
            let is_over = secs_away(history, id).is_some_and(|secs| secs >= expiry);
            ensure!(!(is_kept && is_over), "the session of connection {id} outlived its expiry");
            break;
        }
    }
    Ok(())
}

pub(super) fn acknowledged_changes_are_resumed(history: &History) -> Verdict {
    for connection in history.connections.iter().filter(|it| it.accepted.is_some()) {
        let Some(grant) = connection.granted.as_ref().filter(|it| it.session.is_some()) else {
            continue;
        };
        let found = grant.subscriptions.iter().map(|(key, terms)| (key.clone(), Some(*terms)));
        check(history, &history.subscriptions, connection, found.collect())?;
        let found = grant.received.iter().map(|packet_id| (*packet_id, true));
        check(history, &history.packet_ids, connection, found.collect())?;
    }
    Ok(())
}

/// Each key holds its last acknowledged value, or one that was sent after that.
fn check<K: Ord + Debug, V: Copy + Default + PartialEq + Debug>(
    history: &History,
    updates: &[Update<K, V>],
    resuming: &Connection,
    found: BTreeMap<K, V>,
) -> Verdict {
    let session = resuming.session();
    let mut possible: BTreeMap<&K, Vec<V>> =
        found.keys().map(|key| (key, vec![V::default()])).collect();
    for update in updates.iter().filter(|it| it.sent < resuming.opened) {
        if history.connections[update.connection].session() == session {
            let values = possible.entry(&update.key).or_insert_with(|| vec![V::default()]);
            if update.acked.is_some() {
                values.clear();
            }
            values.push(update.value);
        }
    }
    for (key, values) in possible {
        let value = found.get(key).copied().unwrap_or_default();
        ensure!(values.contains(&value), "{session:?} has {key:?} as {value:?}, not {values:?}");
    }
    Ok(())
}
