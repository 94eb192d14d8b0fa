//! How the session of a bridge differs from a client's.
//!
//! It has a quota of its own and a larger share of memory. Holding it is also how one node of a
//! cluster knows that it runs the bridge, so no other node can take it away.

use serde::{Deserialize, Serialize};

use super::session::{Context, Session};
use super::{Effects, Quota};
use crate::StoreError;

/// What a link with a long round trip may need to have under way.
pub(super) const MAX_HANDED_OUT_BYTES: u64 = 8 << 20;

/// What is stored of a bridge, beside its session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bridge {
    pub quota: Quota,
    /// `None` until it has reached its upstream. In a `Connect`, `None` keeps what is stored.
    pub upstream: Option<Upstream>,
}

/// The bridge's session at the other end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    pub client_id: String,
    /// All that it may be subscribed to.
    pub filters: Vec<String>,
}

impl Session {
    /// `usual` is that of the other sessions.
    #[inline]
    pub(super) fn quota(&self, usual: Quota) -> Quota {
        self.record.bridge.as_ref().map_or(usual, |bridge| bridge.quota)
    }

    /// Forgets every open handshake, as the other end has. Each delivery begins anew.
    pub(super) fn start_over(
        &mut self,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        self.inflight.received.clear();
        let (queue, mut begun) = (&mut self.inflight.queue, Vec::new());
        queue.read((queue.head, queue.mark), cx.tables, &mut begun, |_| true)?;
        for entry in begun.iter().filter(|entry| entry.released) {
            queue.set_released(entry.position, false, cx.tables)?;
        }
        // What is pulled back is handed out again at once, so no timer needs to be noted.
        queue.pull_back(queue.head, cx.tables).map(drop)
    }
}
