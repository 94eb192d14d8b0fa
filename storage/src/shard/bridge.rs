//! How the session of a bridge differs from a client's.
//!
//! It has a quota of its own and a larger share of memory. Holding it is also how one node of a
//! cluster knows that it runs the bridge, so no other node can take it away.

use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::queue::Amount;
use super::session::{Context, Session};
use super::{Effects, Quota, Shard};
use crate::{SessionKey, SessionReport, StoreError, Timestamp};

/// What a link with a long round trip may need to have under way.
pub(super) const MAX_HANDED_OUT_BYTES: u64 = 8 << 20;

/// How far behind its first message a bridge looks for one that the upstream takes.
const LOOK_AHEAD: Amount = Amount { len: 1024, bytes: 32 << 20 };

/// The most bridges that one shard reports.
const MAX_REPORTED: usize = 2048;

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

/// What a shard holds for a bridge, whether or not any config still has it.
#[derive(Debug, Serialize, Deserialize)]
pub struct BridgeReport {
    pub client_id: Arc<str>,
    pub key: SessionKey,
    pub session: SessionReport,
    pub dead_letters: u64,
}

impl Shard {
    /// The bridges whose client ids start with `prefix`.
    pub(super) fn report_bridges(
        &self,
        prefix: &str,
        now: Timestamp,
    ) -> Result<Vec<BridgeReport>, StoreError> {
        let from_prefix = self.by_client_id.range::<str, _>((Included(prefix), Unbounded));
        let mut reports = Vec::new();
        for (client_id, id) in
            from_prefix.take_while(|(it, _)| it.starts_with(prefix)).take(MAX_REPORTED)
        {
            let Some(session) = self.report(client_id, now)? else { continue };
            let list = self.set_aside_list(client_id).and_then(|list| self.sessions.get(&list));
            let dead_letters = list.map_or(0, |list| list.inflight.queue.all.len);
            let (client_id, key) = (client_id.clone(), self.key_of(*id));
            reports.push(BridgeReport { client_id, key, session, dead_letters });
        }
        Ok(reports)
    }
}

impl Session {
    /// Hands out more than the window, however large the first message is.
    pub(super) fn look_ahead(
        &mut self,
        cx: &mut Context<'_, impl Effects>,
    ) -> Result<(), StoreError> {
        let (queue, holder) = (&self.inflight.queue, self.record.holder());
        let Some((first, holder)) = queue.first(queue.head, cx.tables)?.zip(holder) else {
            return Ok(());
        };
        let mut window = LOOK_AHEAD;
        window.add(&first);
        self.hand_out_to(holder, window, cx)
    }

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
