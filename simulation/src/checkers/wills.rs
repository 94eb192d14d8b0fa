//! When a will must not be published. Those that must be are judged as other messages are.

use super::Verdict;
use crate::history::History;

pub(super) fn a_will_follows_the_end_of_its_connection(history: &History) -> Verdict {
    for (id, seen) in &history.wills_seen {
        let was_served = *seen < history.connections[*id].alive;
        ensure!(!was_served, "the will of connection {id} was published while that was served");
    }
    Ok(())
}

pub(super) fn cancelled_wills_stay_unpublished(history: &History) -> Verdict {
    for id in history.seen().filter(|it| it.label.is_will()).map(|it| it.label.connection) {
        ensure!(!is_cancelled(history, id), "the will of connection {id} was published");
    }
    Ok(())
}

fn is_cancelled(history: &History, id: usize) -> bool {
    let connection = &history.connections[id];
    let delay_secs = connection.will.as_ref().and_then(|will| will.delay_secs).unwrap_or(0);
    let next = history.successors(id).next().filter(|next| next.accepted.is_some());
    let is_back_in_time = next.and_then(|next| next.granted.as_ref()).is_some_and(|next| {
        connection.accepted.is_some()
            && next.resumed
            && next.session == connection.session()
            && history.longest_secs(connection.alive, next.at) < delay_secs.into()
    });
    // A broker that has not closed the connection itself can only have ended it for the DISCONNECT.
    let has_read_disconnect = connection.discards_will && !connection.is_closed_by_broker;
    is_back_in_time
        || connection.released.is_some_and(|release| release.discards_will || has_read_disconnect)
}
