//! Carries what the commit thread has to say to the workers.

use keelmq_storage::{ConnectionId, Event, Host, Message, RouteChange, Targets};

use super::{Courier, Mail};
use crate::routes::{Envelope, Recipients, SharedRoutes};

pub struct StoreHost {
    pub routes: SharedRoutes,
    pub courier: Courier,
}

impl Host for StoreHost {
    #[inline]
    fn notify(&mut self, connection: ConnectionId, event: Event) {
        self.courier.add(connection, Mail::Event(connection, event), 0);
    }

    fn route(&mut self, change: RouteChange<'_>) {
        self.routes.write().apply(change);
    }

    fn publish_will(&mut self, will: &Message) -> Targets {
        let (parts, mut recipients) = (will.parts(), Recipients::default());
        let envelope =
            Envelope { topic: will.topic(), qos: parts.qos, retain: parts.retain, sender: None };
        let targets = self.routes.read().find(envelope, &mut recipients);
        for (connection, grant) in recipients.list {
            self.courier.add(connection, Mail::Publish(connection, will.clone(), grant), 0);
        }
        // The client's next connection may be accepted before the next flush, and must not
        // overtake its own will.
        self.flush();
        targets
    }

    fn flush(&mut self) {
        self.courier.post();
    }
}
