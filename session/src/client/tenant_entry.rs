//! Counts a new connection in its tenant, unless that has as many as `max_connections` allows.
//!
//! A node counts the connection first, then sees that all other nodes know, and only then looks at the
//! sum. So of two connections that race for the last place on different nodes, at least one sees the
//! other. A device may always replace its own dead connection.

use std::task::{Context, Poll, ready};

use keelmq_protocol::{Reason, Violation};
use keelmq_storage::admin::{Finding, Inspection};
use keelmq_storage::ids::ShardId;
use keelmq_storage::request::Request;

use crate::connection::Session;
use crate::end::End;
use crate::worker::{Announcement, Pending, Worker};

const FULL: Violation = Violation::new(
    Reason::QuotaExceeded,
    "the tenant has as many connections as its max_connections allows",
);

#[derive(Default)]
pub(super) enum TenantEntry {
    #[default]
    Start,
    /// With the quota.
    AwaitPeers(Announcement, u64),
    /// To learn whether another node has a connection with this client id.
    AwaitHolder(Pending<Finding>),
}

impl TenantEntry {
    pub(super) fn poll(
        &mut self,
        Session { tenant, client_id, .. }: &mut Session,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), End>> {
        let Some(seat) = tenant else { return Poll::Ready(Ok(())) };
        loop {
            let is_replacing = match self {
                Self::Start => {
                    match worker.tenant_quotas(seat.namespace().tenant()).max_connections {
                        None => break,
                        Some(max) if seat.try_take(max) => {
                            *self = Self::AwaitPeers(worker.announce_routes(), max);
                            continue;
                        }
                        Some(_) => worker.shared.registry.holder(client_id).is_some(),
                    }
                }
                Self::AwaitPeers(announcement, max) => {
                    ready!(announcement.poll(cx))?;
                    // On a lone node, taking the place has decided it.
                    let fits = !worker.shared.is_clustered || seat.connections() <= *max;
                    fits || worker.shared.registry.holder(client_id).is_some()
                }
                Self::AwaitHolder(finding) => match ready!(finding.poll(cx))? {
                    Finding::IsConnected(true) => break,
                    _ => return Poll::Ready(Err(FULL.into())),
                },
            };
            if is_replacing {
                break;
            }
            if !worker.shared.is_clustered {
                return Poll::Ready(Err(FULL.into()));
            }
            let shard = ShardId::of(client_id.as_bytes(), worker.store.store().shards().into());
            let inspection = Box::new(Inspection::IsConnected(client_id.clone()));
            let finding = worker.requests.ask(|reply| Request::Inspect(shard, inspection, reply));
            *self = Self::AwaitHolder(finding);
        }
        seat.take();
        Poll::Ready(Ok(()))
    }
}
