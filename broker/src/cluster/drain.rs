//! Sends a draining node's clients away, slowly enough for the other nodes to take them in.

use std::sync::Arc;
use std::time::Duration;

use keelmq_session::operator;
use keelmq_session::shared::Service;

use crate::node::Node;

const MIN_INTERVAL: Duration = Duration::from_millis(50);

/// `rate` is in clients a second.
pub async fn send_clients_away(node: Arc<Node>, rate: u32) {
    let share = (f64::from(rate) * MIN_INTERVAL.as_secs_f64()).ceil() as u32;
    loop {
        node.wait_until(Service::is_draining).await;
        let mut left = share as usize;
        for worker in &node.workers {
            left -= worker.call(move |it| operator::send_away(it, left)).await.unwrap_or(0);
        }
        tokio::time::sleep(Duration::from_secs(1) * share / rate).await;
    }
}
