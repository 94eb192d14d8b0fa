//! Stands for the broker's password checks. It has no ACL.
//!
//! A name that starts with `device` is that of a stored user, whose hash is its password as it is. All
//! other users have the one [`PASSWORD`], and `NAME@TENANT` comes through that tenant's listener.

use std::sync::Arc;
use std::task::{Context, Poll};

use keelmq_protocol::{Access, Connect, Reason, Violation};
use keelmq_session::access::{AccessControl, TopicRules};
use keelmq_session::end::End;
use keelmq_session::login::{
    Admission, Evidence, Login, NO_SUCH_METHOD, ScramServer, StoredProof, Verifier,
};
use keelmq_storage::directory::{Lookup, PasswordId};
use keelmq_storage::identity::{Identity, Principal};

use crate::client::PASSWORD;
use crate::history::tenant_of;

const STORED_PREFIX: &str = "device";

const WRONG_PASSWORD: Violation = Violation::new(Reason::BadUserNameOrPassword, "a wrong password");

pub(super) struct OpenAccess {
    pub(super) has_users: bool,
    pub(super) has_roles: bool,
}

#[derive(Clone)]
pub(super) struct PasswordCheck {
    has_users: bool,
    /// How many more turns the hash takes.
    turns_left: u8,
    outcome: Result<Option<Arc<str>>, Violation>,
    /// The name and the password of a client that claims to be a stored user.
    claim: Option<(Arc<str>, String)>,
}

impl AccessControl for OpenAccess {
    fn has_users(&self) -> bool {
        self.has_users
    }

    fn restricts_topics(&self) -> bool {
        self.has_roles
    }

    fn rules(&self, _: &Principal) -> Option<Box<dyn TopicRules>> {
        None
    }

    fn allows(&self, _: &str, _: &Identity, _: Access, _: &str) -> bool {
        true
    }
}

impl PasswordCheck {
    pub(super) fn new(has_users: bool, turns: u8) -> Self {
        Self {
            has_users,
            turns_left: if has_users { turns } else { 0 },
            outcome: Ok(None),
            claim: None,
        }
    }
}

impl Verifier for PasswordCheck {
    fn client_id<'a>(&'a mut self, connect: &Connect<'a>) -> Result<&'a str, End> {
        Ok(connect.client_id)
    }

    fn claimed_user(&self) -> Option<&str> {
        self.outcome.as_ref().ok()?.as_deref()
    }

    fn check_certificate(&mut self) -> Result<bool, Violation> {
        Ok(false)
    }

    fn user_to_look_up(&self, _: &Connect<'_>) -> Option<&str> {
        self.claim.as_ref().map(|(user, _)| &**user)
    }

    fn set_lookup(&mut self, lookup: &Lookup) {
        let Some((name, password)) = &self.claim else { return };
        let is_right =
            lookup.user.as_ref().is_some_and(|it| it.passwords().contains(&Some(password)));
        self.outcome = is_right.then(|| Some(name.clone())).ok_or(WRONG_PASSWORD);
    }

    fn begin_password_check(&mut self, _: &str, connect: &Connect<'_>) {
        if let Some(name) = connect.username.filter(|it| it.starts_with(STORED_PREFIX)) {
            let password = String::from_utf8_lossy(connect.password.unwrap_or_default());
            (self.claim, self.outcome) =
                (Some((name.into(), password.into())), Err(WRONG_PASSWORD));
        } else if self.has_users {
            let user = connect.username.map(Arc::from);
            self.outcome =
                (connect.password == Some(PASSWORD)).then_some(user).ok_or(WRONG_PASSWORD);
        }
    }

    fn poll_password_check(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Violation>> {
        if self.turns_left == 0 {
            return Poll::Ready(self.outcome.clone().map(drop));
        }
        self.turns_left -= 1;
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn admit(&mut self, client_id: Arc<str>) -> Result<Admission, End> {
        let identity = Identity { user: self.outcome.clone()?, scope: None };
        let principal = Principal { client_id, identity };
        Ok(Admission { principal, login: Box::new(self.clone()), lifetime: None })
    }
}

impl Login for PasswordCheck {
    fn review(&self) -> Result<(), Violation> {
        Ok(())
    }

    fn evidence(&self) -> Evidence<'_> {
        let stored = self.claim.as_ref().map(|(_, it)| StoredProof::Password(PasswordId::of(it)));
        let tenant = self.claimed_user().and_then(tenant_of).filter(|_| stored.is_none());
        Evidence { stored, tenant, ..Evidence::default() }
    }
}

impl ScramServer for PasswordCheck {
    fn challenge(&mut self, _: &[u8]) -> Result<String, Violation> {
        Err(NO_SUCH_METHOD)
    }

    fn verify(&mut self, _: &[u8]) -> Result<(Arc<str>, String), Violation> {
        Err(NO_SUCH_METHOD)
    }
}
