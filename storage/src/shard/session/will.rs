//! A session's will. Its message may be large, so it has a key of its own, which is written when its
//! client connects and read when it is published.

use serde::{Deserialize, Serialize};

use crate::disk::Family;
use crate::error::StoreError;
use crate::ids::QueueId;
use crate::session::Will;
use crate::shard::tables::Tables;

/// Follows a session's id in the key of its will's message.
pub(crate) const WILL: &[u8] = &[2];

/// The first two variants are stored as the `Option<Will>` of format 1 is.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum RecordedWill {
    None,
    /// Only in a stored record of format 1. Loading the shard moves the message out.
    Inline(Box<Will>),
    Apart {
        delay_secs: u32,
        expiry_secs: Option<u32>,
    },
}

impl RecordedWill {
    pub(crate) fn is_some(&self) -> bool {
        !matches!(self, Self::None)
    }

    pub(super) fn delay_secs(&self) -> Option<u32> {
        match self {
            Self::None => None,
            Self::Inline(will) => Some(will.delay_secs),
            Self::Apart { delay_secs, .. } => Some(*delay_secs),
        }
    }

    /// Replaces the will of the session `id`. The caller saves the record.
    pub(crate) fn set(&mut self, id: QueueId, will: Option<Will>, tables: &mut Tables) {
        match will {
            Some(Will { message, delay_secs, expiry_secs }) => {
                tables.put(Family::Messages, tables.key(&[id.0], WILL), message.to_bytes());
                *self = Self::Apart { delay_secs, expiry_secs };
            }
            None if self.is_some() => {
                tables.delete(Family::Messages, tables.key(&[id.0], WILL));
                *self = Self::None;
            }
            None => {}
        }
    }

    /// Gives a will of format 1 its own key. The caller saves the record.
    pub(crate) fn move_out(&mut self, id: QueueId, tables: &mut Tables) {
        if let Self::Inline(will) = self {
            let will = Will::clone(will);
            self.set(id, Some(will), tables);
        }
    }

    pub(crate) fn read(&self, id: QueueId, tables: &Tables) -> Result<Option<Will>, StoreError> {
        let (delay_secs, expiry_secs) = match self {
            Self::None => return Ok(None),
            Self::Inline(will) => return Ok(Some(Will::clone(will))),
            Self::Apart { delay_secs, expiry_secs } => (*delay_secs, *expiry_secs),
        };
        let stored = tables.get(Family::Messages, &tables.key(&[id.0], WILL))?;
        let message = stored.and_then(|stored| tables.disk.bodies().decode(&stored));
        let damage = || StoreError::inconsistent(Family::Messages, "a will is missing");
        Ok(Some(Will { message: message.ok_or_else(damage)?, delay_secs, expiry_secs }))
    }
}
