//! Changes the directory through any node, as the admin API does.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use keelmq_storage::StoreError;
use keelmq_storage::admin::Finding;
use keelmq_storage::directory::{
    self, Actor, Answer, Change, Expect, NewPassword, Order, OrderId, Outcome, Question, Role,
    UserEdit,
};
use keelmq_storage::request::Request;
use keelmq_storage::time::Timestamp;

use crate::audit;
use crate::history::{Credentials, Ordered};
use crate::time::Time;
use crate::world::World;

/// An order that is under way.
pub(crate) struct Errand {
    /// Its index in the history.
    order: usize,
    node: usize,
    requests: Rc<RefCell<Vec<Request>>>,
    outcome: Pin<Box<dyn Future<Output = Result<Outcome, StoreError>>>>,
}

impl World {
    /// Does not wait. Returns the order's index in the history, which is also its actor's name.
    pub fn administer(&mut self, node: usize, change: Change) -> usize {
        let (order, sent) = (self.history.devices.orders.len(), self.history.moment());
        tracing::debug!(order, node, sent, "orders {:.300}", format!("{change:?}"));
        self.history.devices.orders.push(Ordered { change: change.clone(), sent, answer: None });
        let actor = Actor { name: Some(order.to_string()), ..Actor::default() };
        let (id, requests) = (OrderId(order as u64), Rc::<RefCell<Vec<_>>>::default());
        let submitted = requests.clone();
        let outcome = Box::pin(directory::administer(
            move |request| submitted.borrow_mut().push(request),
            Order { id, actor, date: Timestamp(0), change },
        ));
        self.errands.push(Errand { order, node, requests, outcome });
        self.run_errands();
        order
    }

    /// Whether the order has had neither an answer nor an error.
    pub fn is_under_way(&self, order: usize) -> bool {
        self.errands.iter().any(|errand| errand.order == order)
    }

    /// Stops right after the turn that ends the order. `None` if it has no answer within `limit`.
    pub fn await_outcome(&mut self, order: usize, limit: Time) -> Option<Outcome> {
        let deadline = self.now() + limit;
        while self.is_under_way(order) && self.turn(deadline) {}
        self.history.devices.orders[order].answer.clone().map(|(_, outcome)| outcome)
    }

    /// Repeats the order, through one node after another, until it is answered.
    pub fn insist(&mut self, change: Change) -> Outcome {
        let (mut order, mut outcome) = (None::<usize>, None);
        self.wait("an order gets no answer", |world| {
            outcome = order.and_then(|it| world.history.devices.orders[it].answer.clone());
            if outcome.is_none() && order.is_none_or(|it| !world.is_under_way(it)) {
                let node = world.any_node();
                order = Some(world.administer(node, change.clone()));
            }
            outcome.is_some()
        });
        outcome.expect("it has been waited for").1
    }

    /// Repeats the question until it is answered.
    pub fn consult(&mut self, question: Question) -> Answer {
        let mut finding = None;
        self.wait("the directory does not answer", |world| {
            let node = world.any_node();
            finding = audit::call(world, node, |reply| question.clone().into_request(reply));
            finding.is_some()
        });
        let Some(Finding::Directory(answer)) = finding else { panic!("{finding:?}") };
        answer
    }

    /// Notes in the history which orders have taken effect. None may be under way.
    pub fn read_audit_trail(&mut self) {
        let question = Question::Audit { before: u64::MAX, tenant: None, limit: usize::MAX };
        let Answer::Audit(entries, None) = self.consult(question) else {
            panic!("the audit trail does not fit on a page");
        };
        let orders = entries.iter().rev().map(|it| it.actor.name.as_ref()?.parse().ok());
        self.history.devices.applied = orders.map(|it| it.expect("it is an index")).collect();
    }

    pub(crate) fn run_errands(&mut self) {
        self.errands.retain_mut(|Errand { order, node, requests, outcome }| {
            let polled = outcome.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            for request in requests.take() {
                if let Some(process) = &mut self.nodes[*node].process {
                    process.submit(request);
                }
            }
            let Poll::Ready(outcome) = polled else { return true };
            let at = self.history.moment();
            tracing::debug!(order, at, "the order ends: {outcome:?}");
            self.history.devices.orders[*order].answer = outcome.ok().map(|it| (at, it));
            false
        });
    }
}

/// Makes a user that can log in with these credentials, or restores one.
pub fn put_user(credentials: &Credentials, roles: &[&str]) -> Change {
    let hash = credentials.password.as_str().into();
    let edit = UserEdit {
        password: Some(NewPassword { hash, overlap: Duration::ZERO }),
        tenant: Some(credentials.tenant().map(Into::into)),
        is_disabled: Some(false),
        ..with_roles(roles)
    };
    Change::PutUser(credentials.user.as_str().into(), Expect::Anything, edit)
}

pub fn edit_user(user: &str, edit: UserEdit) -> Change {
    Change::PutUser(user.into(), Expect::Existing, edit)
}

pub fn with_roles(roles: &[&str]) -> UserEdit {
    UserEdit { roles: Some(roles.iter().map(|it| (*it).into()).collect()), ..UserEdit::default() }
}

pub fn put_role(name: &str, publish: &[&str], subscribe: &[&str]) -> Change {
    let [publish, subscribe] =
        [publish, subscribe].map(|filters| filters.iter().map(ToString::to_string).collect());
    Change::PutRole(name.into(), Role { publish, subscribe, ..Role::default() })
}
