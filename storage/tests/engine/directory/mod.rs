//! Users, roles, tenants, bans and the audit trail, through restarts and damage.

mod imports;
mod records;
mod repair;
mod tenants;
mod trail;

use std::cell::RefCell;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use keelmq_storage::admin::Finding;
use keelmq_storage::directory::{
    Actor, Answer, AuditEntry, Change, Counts, Expect, NewPassword, Order, OrderId, Outcome,
    Question, Role, User, UserEdit, administer,
};
use keelmq_storage::policy::Quota;
use keelmq_storage::time::Timestamp;

use crate::node::Node;

/// Who gives an order: the tenant whose token it has.
type Token = Option<&'static str>;

const OPERATOR: Token = None;
const ACME: Token = Some("acme");

fn node() -> Node {
    Node::new(2, Quota::default())
}

fn order(token: Token, change: Change) -> Order {
    static LAST_ID: AtomicU64 = AtomicU64::new(0);
    let (id, tenant) = (OrderId(LAST_ID.fetch_add(1, Ordering::Relaxed)), token.map(Into::into));
    Order { id, actor: Actor { tenant, ..Actor::default() }, date: Timestamp(0), change }
}

fn put_user(name: &str, edit: UserEdit) -> Change {
    Change::PutUser(name.into(), Expect::Anything, edit)
}

fn put_role(name: &str) -> Change {
    Change::PutRole(name.into(), Role { publish: vec!["t".into()], ..Role::default() })
}

fn with_password(hash: &str, overlap_secs: u64) -> UserEdit {
    let password = NewPassword { hash: hash.into(), overlap: Duration::from_secs(overlap_secs) };
    UserEdit { password: Some(password), ..UserEdit::default() }
}

fn with_role(role: &str) -> UserEdit {
    UserEdit { roles: Some(vec![role.into()]), ..UserEdit::default() }
}

fn in_tenant(tenant: &str) -> UserEdit {
    UserEdit { tenant: Some(Some(tenant.into())), ..UserEdit::default() }
}

impl Node {
    /// Steps until it is answered, and no further.
    fn administer(&mut self, token: Token, change: Change) -> Outcome {
        let requests = RefCell::new(Vec::new());
        let mut outcome =
            pin!(administer(|it| requests.borrow_mut().push(it), order(token, change)));
        for _ in 0..50 {
            if let Poll::Ready(outcome) =
                outcome.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return outcome.unwrap();
            }
            requests.take().into_iter().for_each(|request| self.submit(request));
            self.step();
        }
        panic!("an order was never answered");
    }

    /// The operator orders each, and none may be refused.
    fn arrange(&mut self, changes: impl IntoIterator<Item = Change>) {
        changes.into_iter().for_each(|change| _ = self.administer(OPERATOR, change).unwrap());
    }

    fn consult(&mut self, question: Question) -> Answer {
        let Finding::Directory(answer) = self.call(|it| question.into_request(it)) else {
            unreachable!()
        };
        answer
    }

    fn user(&mut self, name: &str) -> Option<User> {
        let Answer::User(lookup) = self.consult(Question::User(name.into())) else {
            unreachable!()
        };
        lookup.user
    }

    fn counts(&mut self) -> Counts {
        let Answer::Counts(counts) = self.consult(Question::Counts) else { unreachable!() };
        counts
    }

    /// All pages of the audit trail that `token` may read, the newest entry first.
    fn trail(&mut self, token: Token) -> Vec<AuditEntry> {
        let (mut all, mut next) = (Vec::new(), Some(u64::MAX));
        while let Some(before) = next {
            let question = Question::Audit { before, tenant: token.map(Into::into), limit: 3000 };
            let Answer::Audit(entries, rest) = self.consult(question) else { unreachable!() };
            all.extend(entries);
            next = rest;
        }
        all
    }
}
