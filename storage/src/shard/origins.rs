//! Takes each node's batches once and in order, however often a change of leader repeats them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Declarations, Effects, Shard, Unheard};
use crate::{Members, Origin, StoreError};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Origins {
    members: Members,
    /// The last batch of each origin that has not ended.
    last_batches: BTreeMap<Origin, u64>,
    /// Whose batch is being applied.
    pub(super) current: Origin,
    is_skipping: bool,
}

impl Origins {
    pub(super) fn begin(&mut self, origin: Origin, batch: u64, effects: &mut impl Effects) {
        self.current = origin;
        // A node that is alone repeats nothing, and counts from 1 at each start.
        let is_alone = origin == Origin::ALONE;
        self.is_skipping =
            !is_alone && (self.members.has_ended(origin) || batch != self.last_batch(origin) + 1);
        if !self.is_skipping {
            self.last_batches.extend((!is_alone).then_some((origin, batch)));
            effects.accepted(origin, batch);
        }
    }

    #[inline]
    pub(super) fn is_skipping(&self) -> bool {
        self.is_skipping
    }

    fn last_batch(&self, origin: Origin) -> u64 {
        self.last_batches.get(&origin).copied().unwrap_or(0)
    }
}

impl Shard {
    pub(super) fn set_members(
        &mut self,
        members: Members,
        effects: &mut impl Effects,
    ) -> Result<(), StoreError> {
        let origins = &mut self.header.origins;
        if members.version <= origins.members.version {
            return Ok(());
        }
        let (before, is_first) = (origins.last_batches.len(), origins.members.version == 0);
        origins.last_batches.retain(|origin, _| !members.has_ended(*origin));
        origins.members = members.clone();
        if is_first || origins.last_batches.len() < before {
            self.disconnect_where(|origin| members.has_ended(origin), effects)?;
        }
        Ok(())
    }

    pub(crate) fn forget_origins(&mut self) -> Result<(), StoreError> {
        self.header.origins = Origins::default();
        self.header.declarations.iter_mut().for_each(Declarations::forget_version);
        self.header.outbox.forget_relays(&mut self.tables);
        self.disconnect_where(|_| true, &mut Unheard)
    }

    pub(crate) fn members(&self) -> &Members {
        &self.header.origins.members
    }

    pub(crate) fn last_batch(&self, origin: Origin) -> u64 {
        self.header.origins.last_batch(origin)
    }
}
