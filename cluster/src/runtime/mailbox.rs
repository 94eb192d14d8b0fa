//! What the threads of the two planes and of the links leave for each other.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::net::ReceivedFrame;
use crate::ids::Uptime;
use crate::view::{Health, View};

#[derive(Clone, Default)]
pub(super) struct Mailbox(Arc<Mutex<MailboxContents>>);

#[derive(Default)]
pub(super) struct MailboxContents {
    pub(super) frames: Vec<ReceivedFrame>,
    /// A view that the data plane has not taken yet.
    pub(super) view: Option<Option<View>>,
    pub(super) health: Option<(Uptime, Health)>,
}

impl Mailbox {
    pub(super) fn lock(&self) -> MutexGuard<'_, MailboxContents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
