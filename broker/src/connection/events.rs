//! Publishes who has connected and who has gone, at QoS 0 and only while someone subscribes.

use std::time::SystemTime;

use keelmq_protocol::QoS;
use keelmq_storage::message::Parts;
use serde_json::{Value, json};

use super::{Connection, End};
use crate::outbound::Publication;
use crate::worker::Incoming;

const CONNECTED: &str = "$SYS/events/connected";
const DISCONNECTED: &str = "$SYS/events/disconnected";

impl Connection {
    pub(super) fn report_arrival(&self) {
        self.report(CONNECTED, |_| {});
    }

    pub(super) fn report_departure(&self, end: &End) {
        self.report(DISCONNECTED, |event| {
            let (reason, code, detail) = match end {
                End::Goodbye { .. } => ("client_disconnect".into(), None, None),
                End::Lost(error) => ("connection_lost".into(), None, Some(error.to_string())),
                End::Dismissed(reason, detail) => {
                    let name = reason.to_string().to_lowercase().replace([' ', '-'], "_");
                    (name, Some(reason.code()), Some(detail.to_string()))
                }
            };
            (event["reason"], event["code"]) = (Value::String(reason), code.into());
            event["detail"] = detail.into();
        });
    }

    fn report(&self, topic: &str, add_details: impl FnOnce(&mut Value)) {
        let (worker, session) = (&mut *self.worker.borrow_mut(), &self.session);
        if !worker.node.routes.read().is_wanted(topic) {
            return;
        }
        let mut event = json!({
            "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            "node": worker.node.name,
            "client_id": session.client_id,
            "user": worker.clients.login(session.id).principal.identity.user,
            "address": self.socket.peer,
            "protocol": session.version.to_string(),
            "persistent": session.is_persistent,
        });
        add_details(&mut event);
        let payload = event.to_string();
        let publication = Publication::borrowing(Parts {
            qos: QoS::AtMostOnce,
            retain: false,
            expires_at: None,
            topic: topic.as_bytes(),
            publisher: b"",
            properties: b"",
            payload: payload.as_bytes(),
        });
        let incoming = Incoming { from: session.id, topic, publication, answer: None, claim: None };
        _ = worker.publish(&incoming);
        worker.end_turn();
    }
}
