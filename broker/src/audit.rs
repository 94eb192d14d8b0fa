//! Gives the directory its orders, and adds the changes that are made elsewhere to its audit trail.

use std::sync::Arc;
use std::time::Duration;

use keelmq_storage::directory::{self, Actor, Answer, Change, Order, OrderId, Question};
use keelmq_storage::time;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::node::Node;

/// A change must not wait for the directory: it may be the one that mends the cluster. So an entry is
/// tried again at this interval, for as long as the node runs.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The entries that may wait for that.
static WAITING: Semaphore = Semaphore::const_new(1024);

pub fn order(actor: Actor, change: Change) -> Result<Order, getrandom::Error> {
    Ok(Order { id: OrderId(getrandom::u64()?), actor, date: time::wall(), change })
}

/// Records a change that has been made. The task ends once the entry is stored.
pub fn record(
    node: Arc<Node>,
    actor: Actor,
    [action, target, detail]: [String; 3],
) -> JoinHandle<()> {
    let change = Change::Record { tenant: actor.tenant.clone(), action, target, detail };
    let order = order(actor, change);
    tokio::spawn(async move {
        let (Ok(order), Ok(_place)) = (order, WAITING.try_acquire()) else {
            return tracing::warn!(
                "a change is missing from the audit trail, which is unavailable"
            );
        };
        let submit = |request| node.store.submit(request);
        while directory::administer(submit, order.clone()).await.is_err() {
            // It may have been stored all the same.
            loop {
                tokio::time::sleep(RETRY_INTERVAL).await;
                match directory::ask(submit, Question::Outcome(order.id)).await {
                    Ok(Answer::Outcome(None)) => break,
                    Ok(_) => return,
                    Err(_) => {}
                }
            }
        }
    })
}
