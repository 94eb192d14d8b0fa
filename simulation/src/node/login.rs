//! Logins with one password for all users, and no ACL.

use std::sync::Arc;
use std::task::{Context, Poll};

use keelmq_protocol::{Access, Connect, Reason, Violation};
use keelmq_session::access::{AccessControl, TopicRules};
use keelmq_session::end::End;
use keelmq_session::login::{Admission, Evidence, Login, NO_SUCH_METHOD, ScramServer, Verifier};
use keelmq_storage::directory::Lookup;
use keelmq_storage::identity::{Identity, Principal};

use crate::client::PASSWORD;

const WRONG_PASSWORD: Violation = Violation::new(Reason::BadUserNameOrPassword, "a wrong password");

pub(super) struct OpenAccess {
    pub(super) has_users: bool,
}

#[derive(Clone)]
pub(super) struct PasswordCheck {
    has_users: bool,
    /// How many more turns the hash takes.
    turns_left: u8,
    outcome: Result<Option<Arc<str>>, Violation>,
}

impl AccessControl for OpenAccess {
    fn has_users(&self) -> bool {
        self.has_users
    }

    fn restricts_topics(&self) -> bool {
        false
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
        Self { has_users, turns_left: if has_users { turns } else { 0 }, outcome: Ok(None) }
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
        None
    }

    fn set_lookup(&mut self, _: &Lookup) {}

    fn begin_password_check(&mut self, _: &str, connect: &Connect<'_>) {
        if self.has_users {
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
        Evidence::default()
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
