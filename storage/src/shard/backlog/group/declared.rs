//! What a `[[queues]]` section adds to a group: a backlog that does not need members.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use keelmq_protocol::QoS;
use serde::{Deserialize, Serialize};

use crate::identity::{Identity, Principal};
use crate::log::Member;

/// How many clients a backlog remembers.
const MAX_KNOWN: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Declared {
    /// The section's `filter` names this backlog, so it collects all that matches.
    pub(crate) is_named: bool,
    /// Whether past members are remembered. They are not if a client chose this filter, and the
    /// section names a different one.
    pub(super) remembers: bool,
    /// The clients that have left or have done a job, the latest last. A backlog that no section
    /// names collects only what one of them may read. Otherwise any client could have the broker
    /// store any topic.
    known: Vec<Known>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Known {
    client: Principal,
    has_worked: bool,
}

impl Declared {
    /// Whether anyone has asked for its messages.
    pub(super) fn collects(&self) -> bool {
        self.is_named || !self.known.is_empty()
    }

    pub(crate) fn known(&self) -> impl Iterator<Item = &Principal> {
        self.known.iter().map(|it| &it.client)
    }

    /// Whether a client with this login has done a job. That proves that it may read the queue.
    pub(super) fn has_worked(&self, identity: &Identity) -> bool {
        self.known.iter().any(|it| it.has_worked && it.client.identity.is_like(identity))
    }

    /// A member at QoS 0 has not asked that anything be kept.
    pub(super) fn remember_member(&mut self, member: &Member, has_worked: bool) {
        if member.terms.options.qos > QoS::AtMostOnce {
            self.remember(member.principal(), has_worked);
        }
    }

    fn remember(&mut self, client: Principal, has_worked: bool) {
        if !self.remembers {
            return;
        }
        let is_same = |it: &mut Known| {
            it.client.client_id == client.client_id && it.client.identity.is_like(&client.identity)
        };
        let earlier = self.known.extract_if(.., is_same).next();
        let has_worked = has_worked || earlier.is_some_and(|it| it.has_worked);
        self.known.push(Known { client, has_worked });
        if self.known.len() > MAX_KNOWN {
            self.forget_one();
        }
    }

    /// Clients that have done no job are forgotten first, and then those of the user with the most
    /// client ids. So a flood of clients cannot push out the real workers.
    fn forget_one(&mut self) {
        let mut of_user = BTreeMap::<_, usize>::new();
        self.known().for_each(|it| *of_user.entry(it.identity.user.clone()).or_default() += 1);
        let rank = |it: &Known| (it.has_worked, Reverse(of_user[&it.client.identity.user]));
        let least = (0..self.known.len()).min_by_key(|index| rank(&self.known[*index]));
        self.known.remove(least.unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_clients_pushes_out_neither_a_worker_nor_another_user() {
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
