//! Who is served: one connection for each client id, no intruder, and whoever needs no dead shard.

use super::Verdict;
use crate::history::History;

/// Once a client has a new CONNACK, the broker answers nothing more on its older connections.
pub(super) fn a_client_id_has_one_live_connection(history: &History) -> Verdict {
    for (id, connection) in history.connections.iter().enumerate() {
        let replaced = history.successors(id).find_map(|later| later.accepted);
        let is_late = replaced.is_some_and(|at| at < connection.alive);
        ensure!(!is_late, "connection {id} was served after its successor's CONNACK");
    }
    Ok(())
}

pub(super) fn no_intruder_gets_in(history: &History) -> Verdict {
    for (id, connection) in history.connections.iter().enumerate().filter(|it| it.1.is_intruder) {
        let is_in = connection.granted.is_some() || connection.accepted.is_some();
        ensure!(!is_in, "connection {id} got another user's session");
    }
    Ok(())
}

pub(super) fn healthy_shards_serve_while_another_is_down(history: &History) -> Verdict {
    let unserved = history.probes.iter().find(|probe| !probe.is_served);
    ensure!(unserved.is_none(), "{unserved:?} has waited for a shard that it does not need");
    Ok(())
}
