//! Takes up a shard that comes from a backup.

use super::{Shard, Unheard};
use crate::{StoreError, Timestamp};

impl Shard {
    /// The backup may have been cut in the middle of a log entry, whose rest will never come. Its
    /// connections end at `now`, as they do at the start after a crash.
    pub(crate) fn revive(&mut self, now: Timestamp) -> Result<(), StoreError> {
        self.end_entry(0);
        self.begin_entry(now, &mut Unheard)?;
        self.forget_origins()?;
        let open = self.sessions.iter().filter(|(_, it)| !it.inflight.received.is_empty());
        for id in Vec::from_iter(open.map(|(id, _)| *id)) {
            self.edit(id, &mut Unheard, |session, _| {
                session.inflight.is_received_stale = true;
                Ok(())
            })?;
        }
        self.finish_entry(&mut Unheard)
    }
}
