//! Guarantee 5, and what a CONNACK promises.

use std::collections::BTreeMap;

use super::Verdict;
use crate::history::History;

pub fn a_client_id_has_one_live_connection(history: &History) -> Verdict {
    let connections = history.connections.iter().enumerate();
    let mut spans =
        Vec::from_iter(connections.filter_map(|(id, it)| Some((it.client, it.live?, id))));
    spans.sort_unstable();
    for ((client, (_, end), first), (other, (start, _), second)) in spans.iter().zip(&spans[1..]) {
        ensure!(client != other || end < start, "connections {first} and {second} were both live");
    }
    Ok(())
}

pub fn sessions_are_resumed(history: &History) -> Verdict {
    let mut sessions = BTreeMap::new();
    for (id, connection) in history.connections.iter().enumerate() {
        let Some(session) = connection.session.filter(|_| connection.is_known_to_client) else {
            continue;
        };
        if let Some(before) = sessions.insert(connection.client, session) {
            ensure!(before == session && connection.resumed, "connection {id} lost its session");
        }
    }
    Ok(())
}

pub fn a_will_follows_the_end_of_its_connection(history: &History) -> Verdict {
    for (id, seen) in &history.wills_seen {
        let last_live = history.connections[*id].live.map_or(0, |(_, end)| end);
        ensure!(last_live < *seen, "the will of connection {id} was published while that was live");
    }
    Ok(())
}
