//! What is done with a packet before a case sends it: check the broker's limits, and note what the
//! case will have to clean up.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::limits::Limits;
use super::verdict::Verdict;
use crate::wire::{Packet, Version};

/// Shared by all the connections of one case.
pub(super) struct Preflight<'a> {
    limits: &'a Limits,
    version: Version,
    sessions: RefCell<BTreeSet<String>>,
    retained: RefCell<BTreeSet<String>>,
}

impl<'a> Preflight<'a> {
    pub fn new(limits: &'a Limits, version: Version) -> Self {
        Self { limits, version, sessions: RefCell::default(), retained: RefCell::default() }
    }

    /// Skips the case if the broker has ruled `packet` out, and notes what it will leave behind.
    pub fn admit(&self, packet: &Packet) -> Verdict {
        self.limits.admit(packet, self.version)?;
        self.note(packet);
        Ok(())
    }

    pub fn note(&self, packet: &Packet) {
        match packet {
            Packet::Connect(connect) => {
                let outlives =
                    !connect.clean_start || connect.properties.session_expiry().is_some();
                if !connect.client_id.is_empty() && (outlives || connect.will.is_some()) {
                    self.sessions.borrow_mut().insert(connect.client_id.clone());
                }
                let retained_will = connect.will.iter().filter(|will| will.retain);
                self.retained.borrow_mut().extend(retained_will.map(|will| will.topic.clone()));
            }
            Packet::Publish(publish) if publish.retain => {
                self.retained.borrow_mut().insert(publish.topic.clone());
            }
            _ => {}
        }
    }

    /// The client ids whose sessions or wills may still be on the broker.
    pub fn take_sessions(&self) -> BTreeSet<String> {
        self.sessions.take()
    }

    /// The topics that may still hold a retained message.
    pub fn take_retained(&self) -> BTreeSet<String> {
        self.retained.take()
    }
}
