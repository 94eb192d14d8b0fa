//! Nothing passes from one tenant to another, nor between a tenant and the clients outside.

use std::collections::BTreeMap;

use keelmq_protocol::{Reason, TENANT_PREFIX};

use super::Verdict;
use crate::history::{History, Visit, tenant_of};

/// That goes for retained and delayed messages, wills, jobs, dead letters, replays and events too.
pub(super) fn messages_stay_in_their_tenant(history: &History) -> Verdict {
    let (visits, posts) = (&history.devices.visits, &history.devices.posts);
    let authors = BTreeMap::from_iter(
        posts.iter().map(|it| (&it.payload, &*visits[it.visit].credentials.user)),
    );
    for (id, Visit { credentials, inbox, .. }) in visits.iter().enumerate() {
        // An empty message clears a retained one, and has nothing that names its author.
        for delivery in inbox.iter().filter(|it| !it.payload.is_empty()) {
            // What no device has sent, and is about none, comes from an ordinary client.
            let author =
                authors.get(&delivery.payload).copied().or(user_in_event(&delivery.payload));
            let is_local = author.and_then(tenant_of) == credentials.tenant()
                && !delivery.topic.starts_with(TENANT_PREFIX);
            ensure!(is_local, "visit {id} of {credentials:?} got {delivery:?} from {author:?}");
        }
    }
    Ok(())
}

/// A connection is taken over, and a session found, only if its own tenant has used the client id.
pub(super) fn client_ids_stay_in_their_tenant(history: &History) -> Verdict {
    let visits = &history.devices.visits;
    for (id, visit) in visits.iter().enumerate() {
        let is_twin = |it: &&Visit| {
            it.opened != visit.opened && it.credentials.has_session_of(&visit.credentials)
        };
        let twins_before = |at| visits.iter().filter(is_twin).filter(move |it| it.opened < at);
        if let Some((at, _)) = visit.connack.filter(|_| visit.is_resumed) {
            ensure!(twins_before(at).next().is_some(), "visit {id} found a stranger's session");
        }
        if let Some((at, Reason::SessionTakenOver)) = visit.dismissed {
            // Without a CONNACK, a CONNECT may take effect after later ones.
            let is_earlier = |it: &Visit| {
                it.is_accepted() && it.connack.is_some_and(|(at, _)| at < visit.opened)
            };
            ensure!(!twins_before(at).all(is_earlier), "a stranger took over visit {id}");
        }
    }
    Ok(())
}

fn user_in_event(payload: &str) -> Option<&str> {
    payload.split_once(r#""user":""#)?.1.split('"').next()
}
