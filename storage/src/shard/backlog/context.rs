//! What a backlog may use of its shard while it is changed.

use keelmq_protocol::{QoS, Terms};

use crate::drops::DropCause;
use crate::ids::QueueKey;
use crate::log::ShardMessage;
use crate::message::Message;
use crate::policy::Quota;
use crate::shard::outbox::Outbox;
use crate::shard::queue::Queue;
use crate::shard::tables::Tables;
use crate::time::Timestamp;

pub(crate) struct BacklogContext<'a> {
    pub(crate) key: QueueKey,
    pub(crate) now: Timestamp,
    pub(crate) quota: Quota,
    /// The command is from a log of format 1, and must give the result that it gave at first.
    pub(crate) is_format_1: bool,
    pub(crate) queue: &'a mut Queue,
    pub(crate) tables: &'a mut Tables,
    pub(crate) outbox: &'a mut Outbox,
    pub(super) failures: &'a mut Vec<Failure>,
}

impl BacklogContext<'_> {
    /// The entries of a backlog have no receiver yet, so their grants say nothing.
    pub(crate) fn push(&mut self, message: Message) {
        let grant = Terms::default().grant_from_backlog(QoS::AtMostOnce, false);
        self.queue.push(message, grant, self.now, self.tables);
    }

    /// Has the backlog take another step, once other work has had its turn.
    pub(super) fn continue_later(&mut self) {
        self.outbox.send(self.key.shard.into(), ShardMessage::Resume(self.key.id));
    }
}

/// A message that a group has given up on.
pub(crate) struct Failure {
    pub(crate) cause: DropCause,
    pub(crate) deliveries: u32,
    /// The message, if it gets a dead letter.
    pub(crate) dead_letter: Option<Message>,
}
