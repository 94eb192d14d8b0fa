//! Which wills must be published, and which must not. The other checkers treat them as messages.

use keelmq_storage::session::Will;

use super::Verdict;
use crate::history::{Connection, History};
use crate::label::Label;

pub fn cancelled_wills_stay_unpublished(history: &History) -> Verdict {
    let retained = history.audits.iter().flat_map(|audit| &audit.retained);
    let seen = history.received().map(|(.., received)| &received.message).chain(retained);
    for id in seen.map(Label::of).filter(|it| it.is_will()).map(|label| label.connection) {
        ensure!(!is_cancelled(history, id), "the will of connection {id} was published");
    }
    Ok(())
}

pub(super) fn certainly_published(history: &History) -> impl Iterator<Item = (&Connection, &Will)> {
    history.connections.iter().enumerate().filter_map(|(id, connection)| {
        let (will, next) = (connection.will.as_ref()?, history.successors(id).next()?);
        let away = connection.disconnected.map(|at| history.times[at]);
        let away_secs = away.map_or(0, |since| history.times[next.opened].since(since).as_secs());
        let is_due = away_secs >= will.delay_secs.min(connection.expiry_secs).into()
            || (next.clean_start && next.accepted.is_some());
        let is_armed = connection.accepted.is_some() && !connection.discards_will;
        (is_armed && is_due).then_some((connection, will))
    })
}

fn is_cancelled(history: &History, id: usize) -> bool {
    let connection = &history.connections[id];
    let (Some(will), Some(closed)) = (&connection.will, connection.closed) else { return true };
    let next = history.successors(id).next().and_then(|next| next.accepted.as_ref());
    let is_back_in_time = next.is_some_and(|next| {
        next.resumed
            && next.session == connection.session()
            && history.longest_secs(closed, next.at) < will.delay_secs.into()
    });
    is_back_in_time || (connection.discards_will && connection.disconnected.is_some())
}
