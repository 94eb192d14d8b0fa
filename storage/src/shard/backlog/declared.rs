//! What a `[[queues]]` section adds to a group: a backlog that does not need members.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::Principal;

/// How many former members are remembered.
const MAX_FORMER: usize = 256;

/// How many of those may be one user's, so that one user cannot push out the others.
const MAX_FORMER_OF_USER: usize = 16;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Declared {
    /// The section's `filter` names this backlog, so it collects all that matches.
    pub(super) is_named: bool,
    /// Members that have left, the latest last. A backlog that is not named goes on collecting what
    /// they may read. If it collected more, any client could have the broker store any topic.
    pub(super) former: VecDeque<Principal>,
}

impl Declared {
    /// Whether anyone has asked for its messages.
    pub(super) fn collects(&self) -> bool {
        self.is_named || !self.former.is_empty()
    }

    pub(super) fn remember(&mut self, member: Principal) {
        self.former.retain(|known| *known != member);
        let is_same_user = |known: &Principal| known.identity.user == member.identity.user;
        if self.former.iter().filter(|known| is_same_user(known)).count() >= MAX_FORMER_OF_USER {
            self.former.iter().position(is_same_user).map(|oldest| self.former.remove(oldest));
        } else if self.former.len() >= MAX_FORMER {
            self.former.pop_front();
        }
        self.former.push_back(member);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    #[test]
    fn one_user_with_many_client_ids_pushes_out_only_its_own() {
        let member = |user: &str, id: usize| Principal {
            client_id: id.to_string().into(),
            identity: Identity { user: Some(user.into()), scope: None },
        };
        let mut declared = Declared::default();
        declared.remember(member("worker", 0));
        (0..1000).for_each(|id| declared.remember(member("stranger", id)));
        assert_eq!(declared.former.len(), 1 + MAX_FORMER_OF_USER);
        assert_eq!(declared.former[0], member("worker", 0));
    }
}
