//! The directory: the users, roles, tenants and bans of a cluster, and its audit trail.
//!
//! One shard holds all of it. So its changes have one order, each commits together with its audit
//! entry, and an import is all or nothing. The users stay on that shard's disk, and a login asks for
//! its own. All else that decides access is the [`Catalog`], which every node keeps in memory.
//!
//! Start at [`administer`]. The state machine is in `shard/directory/`.

mod audit;
mod catalog;
mod changed_users;
mod forgotten;
mod order;
mod question;
mod records;

use std::sync::Arc;

pub use self::audit::{Actor, AuditEntry, TENANT_DELETION};
pub(crate) use self::catalog::Marks;
pub use self::catalog::{Catalog, CatalogChange, CatalogUpdate};
pub use self::changed_users::UserChange;
pub(crate) use self::forgotten::{Class, Forgotten};
pub use self::order::{
    Change, Effect, Expect, ImportId, ImportStep, NewPassword, Order, OrderId, Outcome, Refusal,
    RefusalKind, Row, UserEdit,
};
pub use self::question::{Answer, Counts, Lookup, Question, UserPage, UserQuery};
pub use self::records::{Ban, BanKind, PasswordId, Quotas, Role, Standing, Tenant, User};
use crate::admin::{Finding, Inspection};
use crate::error::StoreError;
use crate::ids::ShardId;
use crate::request::{Reply, Request};

/// Every store has this one.
pub const SHARD: ShardId = ShardId(0);

/// The name of a user, a role or a tenant, or what a ban applies to.
pub type Name = Arc<str>;

/// Carries out an order. When it returns, a change holds on every node that serves clients.
/// `submit` hands a request to the store. After an error, the change may or may not have been made.
pub async fn administer(submit: impl Fn(Request), order: Order) -> Result<Outcome, StoreError> {
    let id = order.id;
    call(&submit, |reply| Request::Administer(Box::new(order), reply)).await?;
    // A notice could be lost with its leader, but every replica knows the outcome.
    let Answer::Outcome(Some(outcome)) = ask(&submit, Question::Outcome(id)).await? else {
        return Err(StoreError::Stopped);
    };
    // Even a refusal may tell of a change that has yet to reach all nodes, such as a deletion.
    announce(&submit).await?;
    Ok(outcome)
}

/// Returns once every node that serves clients has the catalog that this one knows of.
pub async fn announce(submit: impl Fn(Request)) -> Result<(), StoreError> {
    call(&submit, Request::Announce).await
}

/// The answer covers every change that was answered before the question.
pub async fn ask(submit: impl Fn(Request), question: Question) -> Result<Answer, StoreError> {
    match call(&submit, |reply| question.into_request(reply)).await? {
        Finding::Directory(answer) => Ok(answer),
        _ => Err(StoreError::Stopped),
    }
}

impl Question {
    /// It is answered with a [`Finding::Directory`].
    pub fn into_request(self, reply: Reply<Finding>) -> Request {
        Request::Inspect(SHARD, Box::new(Inspection::Directory(self)), reply)
    }
}

async fn call<T>(
    submit: &impl Fn(Request),
    request: impl FnOnce(Reply<T>) -> Request,
) -> Result<T, StoreError> {
    let (reply, answer) = futures_channel::oneshot::channel();
    submit(request(reply));
    answer.await.map_err(|_| StoreError::Stopped)
}
