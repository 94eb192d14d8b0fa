//! What a `[[queues]]` section adds to a group: a backlog that does not need members.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use keelmq_protocol::QoS;
use serde::{Deserialize, Serialize};

use super::{Member, Seat};
use crate::{Identity, Principal};

/// How many clients a backlog remembers.
const MAX_KNOWN: usize = 256;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Declared {
    /// The section's `filter` names this backlog, so it collects all that matches.
    pub(super) is_named: bool,
    /// False for a filter that a client has chosen though the section names another.
    pub(super) remembers: bool,
    /// Those who have left or have done a job, the latest last. A backlog that is not named goes on
    /// collecting what they may read. Otherwise any client could have the broker store any topic.
    known: Vec<Known>,
    /// The members that have done a job, and so are among the known already.
    working: BTreeSet<Seat>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Known {
    client: Principal,
    has_worked: bool,
}

impl Declared {
    /// Whether anyone has asked for its messages.
    pub(super) fn collects(&self) -> bool {
        self.is_named || !self.known.is_empty()
    }

    pub(super) fn known(&self) -> impl Iterator<Item = &Principal> {
        self.known.iter().map(|it| &it.client)
    }

    /// Whether a client with this login has done a job, which a stranger cannot.
    pub(super) fn has_worked(&self, identity: &Identity) -> bool {
        self.known.iter().any(|it| it.has_worked && it.client.identity == *identity)
    }

    pub(super) fn on_job_done(&mut self, seat: Seat, member: &Member) {
        if self.working.insert(seat) {
            self.remember_member(member, true);
        }
    }

    pub(super) fn on_left(&mut self, seat: Seat, member: &Member) {
        let has_worked = self.working.remove(&seat);
        self.remember_member(member, has_worked);
    }

    /// One at QoS 0 has not asked that anything be kept.
    fn remember_member(&mut self, member: &Member, has_worked: bool) {
        if member.terms.options.qos > QoS::AtMostOnce {
            self.remember(member.principal(), has_worked);
        }
    }

    fn remember(&mut self, client: Principal, has_worked: bool) {
        if !self.remembers {
            return;
        }
        let earlier = self.known.extract_if(.., |it| it.client == client).next();
        let has_worked = has_worked || earlier.is_some_and(|it| it.has_worked);
        self.known.push(Known { client, has_worked });
        if self.known.len() > MAX_KNOWN {
            self.forget_one();
        }
    }

    /// So that strangers cannot push the workers out, those who have done no job go first, and
    /// then those of the user with the most client ids.
    fn forget_one(&mut self) {
        let mut of_user = BTreeMap::<_, usize>::new();
        self.known().for_each(|it| *of_user.entry(it.identity.user.clone()).or_default() += 1);
        let rank = |it: &Known| (it.has_worked, Reverse(of_user[&it.client.identity.user]));
        let least = (0..self.known.len()).min_by_key(|index| rank(&self.known[*index]));
        self.known.remove(least.unwrap_or_default());
    }
}

impl Member {
    fn principal(&self) -> Principal {
        Principal { client_id: self.client_id.clone(), identity: self.identity.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_pushes_out_neither_a_worker_nor_another_user() {
        let client = |user: Option<&str>, id: usize| Principal {
            client_id: id.to_string().into(),
            identity: Identity { user: user.map(Into::into), scope: None },
        };
        let mut declared = Declared { remembers: true, ..Declared::default() };
        declared.remember(client(None, 0), true);
        declared.remember(client(Some("ann"), 0), false);
        (1..1000).for_each(|id| declared.remember(client(None, id), false));
        assert_eq!(declared.known().count(), MAX_KNOWN);
        assert!(declared.known().take(2).eq([&client(None, 0), &client(Some("ann"), 0)]));
    }
}
