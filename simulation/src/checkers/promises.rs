//! Which messages the broker has promised to keep, and which subscriptions they are promised to.
//!
//! Only what is certain counts: any doubt about a session or a subscription cancels the promise.

use std::collections::BTreeMap;

use keelmq_protocol::{QoS, Terms, matches};

use crate::history::{Connection, Draft, History, Label, Moment, SessionKey};

/// A message that must not be lost. It was routed between `from` and `to`.
pub(super) struct Promise<'a> {
    pub(super) label: Label,
    pub(super) draft: &'a Draft,
    pub(super) from: Moment,
    pub(super) to: Moment,
}

/// A subscription, from its SUBACK until the next change to it was sent or its session may have
/// ended.
pub(super) struct Standing<'a> {
    /// The index of the connection that made it, and that connection.
    pub(super) id: usize,
    pub(super) connection: &'a Connection,
    pub(super) filter: &'a str,
    pub(super) terms: Terms,
    pub(super) from: Moment,
    pub(super) until: Moment,
}

/// The end of a time that is not known to have ended.
const OPEN_END: Moment = Moment::MAX - 1;

/// The acknowledged publishes, and the wills that had to be published.
pub(super) fn promises(history: &History) -> Vec<Promise<'_>> {
    let publishes = history.acknowledged().into_iter().map(|(first, acked)| Promise {
        label: first.label,
        draft: &first.draft,
        from: first.sent,
        to: first.draft.delay_secs.map_or(acked, |_| OPEN_END),
    });
    let wills = history.connections.iter().enumerate().filter_map(|(id, connection)| {
        let draft = connection.will.as_ref().filter(|will| is_will_due(history, id, will))?;
        Some(Promise { label: Label::will(id), draft, from: connection.opened, to: OPEN_END })
    });
    publishes.chain(wills).collect()
}

/// `id` is the subscription id. Ordinary subscriptions have none.
pub(super) fn standing(history: &History, id: Option<u32>) -> Vec<Standing<'_>> {
    let (changes, ends) = (&history.subscriptions, session_ends(history));
    let all = changes.iter().enumerate().filter_map(|(index, change)| {
        let terms = change.value.filter(|terms| terms.id.map(u32::from) == id)?;
        let connection = &history.connections[change.connection];
        let next = changes[index + 1..].iter().find(|later| {
            later.key == change.key
                && history.connections[later.connection].client == connection.client
        });
        let end = connection.session().map_or(Moment::MAX, |session| ends[&session]);
        let until = next.map_or(end, |next| next.sent.min(end));
        Some(Standing {
            id: change.connection,
            connection,
            filter: &change.key,
            terms,
            from: change.acked?,
            until,
        })
    });
    all.collect()
}

impl Standing<'_> {
    /// Whether it stood, on the message's broker, for all the time in which that was routed.
    pub(super) fn spans(&self, promise: &Promise<'_>, history: &History) -> bool {
        history.connections[promise.label.connection].is_upstream == self.connection.is_upstream
            && self.from < promise.from
            && promise.to < self.until
    }

    /// Whether an ordinary subscription has to get the message.
    pub(super) fn covers(&self, promise: &Promise<'_>, history: &History) -> bool {
        let is_own = history.publisher(promise.label) == self.connection.client;
        self.spans(promise, history)
            && matches(self.filter, &promise.draft.topic)
            && !(self.terms.options.no_local && is_own)
    }

    /// Whether it gets the message through a queue, if its session is persistent.
    pub(super) fn queues(&self, draft: &Draft) -> bool {
        self.terms.options.qos.min(draft.qos) > QoS::AtMostOnce
    }
}

/// For each session: the last moment at which it certainly existed.
fn session_ends(history: &History) -> BTreeMap<SessionKey, Moment> {
    let mut ends = BTreeMap::new();
    for (id, connection) in history.connections.iter().enumerate() {
        let Some(session) = connection.session() else { continue };
        let is_last = history.successors(id).next().is_none();
        let end = if is_last { Moment::MAX } else { connection.opened.max(connection.alive) };
        let known = ends.entry(session).or_insert(end);
        *known = end.max(*known);
    }
    ends
}

fn is_will_due(history: &History, id: usize, will: &Draft) -> bool {
    let connection = &history.connections[id];
    let delay_secs = will.delay_secs.unwrap_or(0).min(connection.expiry_secs);
    // A wipe ends the session, and so the delay.
    let is_wiped = history
        .successors(id)
        .next()
        .is_some_and(|next| next.clean_start && next.accepted.is_some());
    let is_delay_over = delay_secs == 0
        || (is_wiped && is_ordered(history, id))
        || secs_away(history, id).is_some_and(|secs| secs >= delay_secs.into());
    !connection.discards_will && history.has_ended(id) && is_delay_over
}

/// How long the client certainly stayed away after this connection, by a lone node's clock.
pub(super) fn secs_away(history: &History, id: usize) -> Option<u64> {
    let left = history.connections[id].released.filter(|_| history.layout.is_lone())?;
    let back =
        history.successors(id).next()?.granted.as_ref().filter(|_| is_ordered(history, id))?;
    Some(back.asked_at.since(left.time).as_secs())
}

/// Whether no earlier CONNECT of the same client can have taken effect after this one.
fn is_ordered(history: &History, id: usize) -> bool {
    history.connections[id].accepted.is_some() && unordered_before(history, id).next().is_none()
}

/// The earlier connections of the same client whose CONNECT may take effect after this one's.
pub(super) fn unordered_before(history: &History, id: usize) -> impl Iterator<Item = &Connection> {
    let connection = &history.connections[id];
    history.connections[..id].iter().filter(move |earlier| {
        let is_granted_before =
            earlier.granted.as_ref().is_some_and(|it| it.at < connection.opened);
        earlier.client == connection.client && !earlier.is_intruder && !is_granted_before
    })
}
