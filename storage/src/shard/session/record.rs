//! The part of a session that changes only when a connection comes or goes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::will::RecordedWill;
use crate::bridge::Bridge;
use crate::disk::Family;
use crate::format::encode;
use crate::identity::{Identity, Principal};
use crate::ids::{ConnectionKey, Epoch, QueueId};
use crate::shard::tables::Tables;
use crate::time::Timestamp;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) client_id: Arc<str>,
    pub(crate) identity: Identity,
    /// A session that is not persistent is stored only for its will, and for its assignments.
    pub(crate) persistent: bool,
    pub(crate) epoch: Epoch,
    pub(crate) expiry_secs: u32,
    pub(crate) will: RecordedWill,
    pub(crate) presence: Presence,
    pub(crate) bridge: Option<Box<Bridge>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Presence {
    Connected { holder: ConnectionKey, window: u16 },
    Away { since: Timestamp },
}

impl Record {
    /// A record that has never had a connection, and does not expire.
    pub(crate) fn new(client_id: Arc<str>, now: Timestamp) -> Self {
        Self {
            client_id,
            identity: Identity::default(),
            persistent: false,
            epoch: Epoch::default(),
            expiry_secs: u32::MAX,
            will: RecordedWill::None,
            presence: Presence::Away { since: now },
            bridge: None,
        }
    }

    pub(crate) fn save(&self, id: QueueId, tables: &mut Tables) {
        tables.put(Family::Sessions, tables.key(&[id.0], &[]), encode(self));
    }

    pub(crate) fn principal(&self) -> Principal {
        Principal { client_id: self.client_id.clone(), identity: self.identity.clone() }
    }

    pub(crate) fn holder(&self) -> Option<ConnectionKey> {
        let Presence::Connected { holder, .. } = self.presence else { return None };
        Some(holder)
    }

    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        let Presence::Away { since } = self.presence else { return None };
        (self.expiry_secs != u32::MAX).then(|| since.after_secs(self.expiry_secs))
    }

    fn will_at(&self) -> Option<Timestamp> {
        let Presence::Away { since } = self.presence else { return None };
        self.will.delay_secs().map(|secs| since.after_secs(secs))
    }

    /// When something next happens to the session if its client stays away.
    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        self.expires_at().into_iter().chain(self.will_at()).min()
    }
}
