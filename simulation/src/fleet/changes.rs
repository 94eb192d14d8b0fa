//! What the operator of a random run does to the directory: revokes at any time, and makes good later.

use std::collections::VecDeque;
use std::time::Duration;

use keelmq_storage::directory::{BanKind, Change, Name, NewPassword, UserEdit};

use super::{Device, qualify};
use crate::history::Credentials;
use crate::operator::{edit_user, put_role, put_user, with_roles};
use crate::random::pick;
use crate::world::World;

const READER: &str = "reader";
const WRITER: &str = "writer";

/// Longer than any run.
const OVERLAP: Duration = Duration::from_secs(86_400);

pub(super) struct Changes {
    /// They are never revoked, but move from one role to the next with the same rights.
    absentees: Vec<Credentials>,
    moves: usize,
    /// Each is ordered once the one before it has been answered.
    planned: VecDeque<Change>,
    current: Option<usize>,
}

impl Changes {
    pub(super) fn new(absentees: Vec<Credentials>) -> Self {
        Self { absentees, moves: 0, planned: VecDeque::new(), current: None }
    }

    /// Gives everyone all rights, and waits for that.
    pub(super) fn restore_all(&mut self, world: &mut World, devices: &[Device]) {
        let role = absentee_role(self.moves);
        let roles = [whole_role(READER), whole_role(WRITER), put_role(&role, &[], &["t/#"])];
        let absentees = self.absentees.iter().map(|it| put_user(it, &[&role]));
        let users = devices.iter().map(|it| put_user(&it.credentials, &[READER, WRITER]));
        for change in roles.into_iter().chain(absentees).chain(users) {
            world.insist(change).expect("the order is valid");
        }
    }

    /// Returns a change that takes something from `device`, and plans its undoing.
    pub(super) fn revocation(&mut self, world: &mut World, device: &mut Device) -> Change {
        let (user, role) =
            (device.credentials.user.clone(), pick(&mut world.rng, [READER, WRITER]));
        let change = match world.rng.u32(..9) {
            0 => Change::DeleteUser(user.into()),
            1 => edit_user(&user, UserEdit { is_disabled: Some(true), ..UserEdit::default() }),
            2 => edit_user(&user, with_roles(&[role])),
            3 | 4 => return self.rotation(world, device),
            5 | 6 => return self.ban(world, &device.credentials),
            kind => {
                // A user cannot be given a role that is missing, so this goes first.
                self.planned.push_front(whole_role(role));
                let narrowed = put_role(role, &["u"], &["u"]);
                return if kind == 7 { narrowed } else { Change::DeleteRole(role.into()) };
            }
        };
        self.planned.push_back(put_user(&device.credentials, &[READER, WRITER]));
        change
    }

    /// Orders the next planned change, or the last one again if it has had no answer.
    pub(super) fn go_on(&mut self, world: &mut World) {
        if self.current.is_some_and(|order| world.is_under_way(order)) {
            return;
        }
        let last = self.current.take().map(|order| &world.history.devices.orders[order]);
        let unanswered = last.filter(|it| it.answer.is_none()).map(|it| it.change.clone());
        match unanswered.or_else(|| self.planned.pop_front()) {
            Some(change) => {
                let node = world.any_node();
                self.current = Some(world.administer(node, change));
            }
            None if world.rng.u32(..4) == 0 => self.plan_move(),
            None => {}
        }
    }

    fn rotation(&mut self, world: &mut World, device: &mut Device) -> Change {
        let Device { credentials, old_password, .. } = device;
        let hash = format!("password {}", world.history.devices.orders.len());
        *old_password = std::mem::replace(&mut credentials.password, hash.clone());
        let overlap = pick(&mut world.rng, [Duration::ZERO, OVERLAP]);
        let password = Some(NewPassword { hash: hash.into(), overlap });
        // With the password again, in case the first order is lost.
        let end =
            UserEdit { password: password.clone(), ends_overlap: true, ..UserEdit::default() };
        self.planned.push_back(edit_user(&credentials.user, end));
        edit_user(&credentials.user, UserEdit { password, ..UserEdit::default() })
    }

    /// A plain client id would ban an ordinary client too.
    fn ban(&mut self, world: &mut World, credentials: &Credentials) -> Change {
        let (kind, value) = match world.rng.u32(..3) {
            0 => (BanKind::User, credentials.user.clone()),
            1 => (BanKind::User, qualify(credentials, &credentials.user)),
            _ => (BanKind::ClientId, qualify(credentials, &credentials.client_id)),
        };
        let value = Name::from(value);
        self.planned.push_back(Change::DeleteBan(kind, value.clone()));
        Change::PutBan(kind, value, None, None)
    }

    fn plan_move(&mut self) {
        let (old, new) = (absentee_role(self.moves), absentee_role(self.moves + 1));
        self.moves += 1;
        self.planned.push_back(put_role(&new, &[], &["t/#"]));
        self.planned
            .extend(self.absentees.iter().map(|it| edit_user(&it.user, with_roles(&[&new]))));
        self.planned.push_back(Change::DeleteRole(old.into()));
    }
}

fn whole_role(name: &str) -> Change {
    match name {
        READER => put_role(name, &[], &["#", "$SYS/#"]),
        _ => put_role(name, &["#"], &[]),
    }
}

fn absentee_role(moves: usize) -> String {
    format!("absentee-{moves}")
}
