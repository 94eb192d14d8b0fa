//! This node's lease, as its holder sees it.

use std::time::Duration;

use keelmq_storage::ids::Incarnation;

use crate::ids::Uptime;
use crate::metadata::{Lease, NodeEpoch};

pub(super) struct LeaseHolder {
    epoch: NodeEpoch,
    /// The last grant, and when it runs out.
    granted: Option<(Incarnation, Uptime)>,
    /// Whether this node's metadata shows that grant.
    is_listed: bool,
    /// A report is also the request to renew the lease.
    is_report_due: bool,
}

impl LeaseHolder {
    pub(super) fn new(starts: u32) -> Self {
        let epoch = NodeEpoch { starts, rejoins: 0 };
        Self { epoch, granted: None, is_listed: false, is_report_due: true }
    }

    pub(super) fn lease(&self) -> Option<(Incarnation, Uptime)> {
        self.granted.filter(|_| self.is_listed)
    }

    /// Returns whether the grant is for `listed`, the lease that the metadata shows for this node.
    pub(super) fn on_grant(
        &mut self,
        incarnation: Incarnation,
        asked_at: Uptime,
        listed: Option<Lease>,
    ) -> bool {
        // In a grant to an earlier epoch, `asked_at` may be the uptime of another process.
        let lease =
            listed.filter(|lease| lease.epoch == self.epoch && lease.incarnation == incarnation);
        let Some(lease) = lease else { return false };
        self.granted = self.granted.max(Some((incarnation, asked_at + lease.length)));
        true
    }

    /// Gives up a grant that expired more than `grace` ago, and compares the grant with `listed`.
    pub(super) fn refresh(&mut self, listed: Option<Lease>, grace: Duration, now: Uptime) {
        if self.granted.take_if(|(_, end)| now > *end + grace).is_some() {
            self.epoch.rejoins += 1;
        }
        let listed = listed.map(|lease| lease.incarnation);
        self.is_listed = self.granted.is_some_and(|(incarnation, _)| listed == Some(incarnation));
    }

    /// The next request is for a new lease, and no grant of the old one counts any more.
    pub(super) fn give_up(&mut self) {
        self.granted = None;
        self.epoch.rejoins += 1;
    }

    pub(super) fn has_grant(&self) -> bool {
        self.granted.is_some()
    }

    pub(super) fn epoch(&self) -> NodeEpoch {
        self.epoch
    }

    pub(super) fn request_report(&mut self) {
        self.is_report_due = true;
    }

    pub(super) fn take_report_due(&mut self) -> bool {
        std::mem::take(&mut self.is_report_due)
    }
}
