//! The allocator, and giving its free memory back to the system.

use std::time::Duration;

use keelmq::Broker;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub const RELEASE_INTERVAL: Duration = Duration::from_secs(1);

/// mimalloc gives back what has been free for a few seconds, but it looks only while a thread
/// allocates. So a broker that is idle after a spike would keep it all.
///
/// This is that same look. It is not forced, so memory that is soon used again stays.
pub fn release(broker: &Broker) {
    let collect = || mimalloc::collect(false);
    // Each thread keeps some empty pages that only it can free, and the workers have the most.
    broker.on_each_worker(collect);
    collect();
}
