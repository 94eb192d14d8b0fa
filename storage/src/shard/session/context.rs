//! What a session may use of its shard while it is changed.

use crate::drops::Drops;
use crate::policy::Quota;
use crate::shard::outbox::Outbox;
use crate::shard::queue::Entry;
use crate::shard::tables::Tables;
use crate::time::Timestamp;

pub(crate) struct SessionContext<'a, E> {
    pub(crate) now: Timestamp,
    pub(crate) quota: Quota,
    pub(crate) is_format_1: bool,
    pub(crate) tables: &'a mut Tables,
    pub(crate) drops: &'a mut Drops,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) effects: &'a mut E,
    /// Set if the session has stopped evicting before it was under its quota.
    pub(super) is_overfull: bool,
    /// Empty between uses.
    pub(super) scratch: &'a mut Vec<Entry>,
}
