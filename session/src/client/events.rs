//! Reports who has connected and who has gone: in the log, and on `$SYS/events/...`. Those messages
//! are at QoS 0, and are made only while someone subscribes. Those of a tenant's clients stay in it.

use std::net::SocketAddr;

use keelmq_protocol::{QoS, split_tenant};
use keelmq_storage::message::{Message, Parts};
use serde_json::{Value, json};

use crate::connection::Session;
use crate::end::End;
use crate::worker::{Kind, Worker};

const CONNECTED: &str = "$SYS/events/connected";
const DISCONNECTED: &str = "$SYS/events/disconnected";

pub(super) fn connected(worker: &mut Worker, session: &Session) {
    let Kind::Remote { peer, .. } = worker.clients.own(session.id).kind else { return };
    tracing::debug!(client = &*session.client_id, %peer, "connected");
    publish(worker, session, peer, CONNECTED, |_| {});
}

pub(super) fn disconnected(worker: &mut Worker, session: &Session, end: &End) {
    let Kind::Remote { peer, .. } = worker.clients.own(session.id).kind else { return };
    let user = worker.clients.own(session.id).principal.identity.user.as_deref();
    end.log(Some(&session.client_id), user, peer);
    publish(worker, session, peer, DISCONNECTED, |event| {
        let (reason, code, detail) = match end {
            End::Disconnected { .. } => ("client_disconnect".into(), None, None),
            End::Lost(error) => ("connection_lost".into(), None, Some(error.to_string())),
            End::Closed(reason, detail) => {
                let name = reason.to_string().to_lowercase().replace([' ', '-'], "_");
                (name, Some(reason.code()), Some(detail.to_string()))
            }
        };
        (event["reason"], event["code"]) = (Value::String(reason), code.into());
        event["detail"] = detail.into();
    });
}

fn publish(
    worker: &mut Worker,
    session: &Session,
    peer: SocketAddr,
    topic: &str,
    add_details: impl FnOnce(&mut Value),
) {
    let qualified = session.tenant.as_ref().map(|seat| seat.namespace().qualify(topic));
    let topic = qualified.as_deref().unwrap_or(topic);
    if !worker.shared.routes.read().is_wanted(topic) {
        return;
    }
    let mut event = json!({
        "time": humantime::format_rfc3339_millis(worker.shell.date()).to_string(),
        "node": worker.shared.name,
        "client_id": split_tenant(&session.client_id).1,
        "user": worker.clients.own(session.id).principal.identity.user,
        "address": peer,
        "protocol": session.version.to_string(),
        "persistent": session.is_persistent,
    });
    add_details(&mut event);
    let message = Message::new(Parts {
        qos: QoS::AtMostOnce,
        retain: false,
        expires_at: None,
        topic: topic.as_bytes(),
        publisher: b"",
        properties: b"",
        payload: event.to_string().as_bytes(),
    });
    worker.publish_unanswered(session.id, &message);
}
