//! A benchmark for any broker.
//!
//! The loop is closed end to end: a publisher has at most a window of messages that are
//! unacknowledged or not yet seen by every subscriber. Rates count deliveries, except that a
//! backlog's counts acknowledgements. A run with a gap or a repeat in any sequence does not count.

mod clients;
pub mod compare;
mod error;
mod footprint;
mod idle;
mod load;
mod outcome;
pub(crate) mod process;
mod progress;
mod scenario;
mod settings;
pub mod single;
mod stamp;
mod suback;
mod traffic;

use std::path::PathBuf;

pub use self::error::Error;
pub use self::load::relay;

use self::clients::Clients;
use self::footprint::Footprint;
use self::outcome::{Finding, Latency, Loss, Memory, Outcome, Period, Subacks, Traffic};
use self::progress::Progress;
use self::scenario::Scenario;
use self::settings::Settings;
use crate::target::Target;

const NEEDS_PID: &str = "idle reads the broker's memory, so it needs --pid";
const NEEDS_STREAM: &str = "replay needs KeelMQ with a stream of site/#, and runs only if named";

/// What is measured: one broker, or the nodes of a cluster.
struct Subject {
    publish_at: Target,
    subscribe_at: Target,
    /// Its processes on this machine, if they are known. What they use is summed.
    pids: Vec<u32>,
    has_stream: bool,
    /// Where it keeps its data, if that is known.
    folder: Option<PathBuf>,
}

/// Runs one scenario once, and leaves no session behind if the broker still answers.
async fn measure(
    subject: &Subject,
    scenario: Scenario,
    settings: &Settings,
    progress: &Progress,
) -> Result<Finding, Error> {
    if scenario == Scenario::Replay && !subject.has_stream {
        return Ok(Finding::Skipped { skipped: NEEDS_STREAM });
    }
    let clients = Clients::new(subject, settings, progress);
    let Some(load) = settings.load(scenario) else {
        return Ok(match scenario {
            Scenario::Suback => Finding::Subacks(suback::measure(&clients, "temp").await?),
            Scenario::SubackWildcard => Finding::Subacks(suback::measure(&clients, "+").await?),
            _ if subject.pids.is_empty() => Finding::Skipped { skipped: NEEDS_PID },
            _ => Finding::Memory(idle::measure(&clients, &subject.pids).await?),
        });
    };
    let traffic = traffic::measure(&clients, load, subject).await;
    let sessions = if load.persistent { load.shape.receivers() } else { 0 };
    let ended = clients.end_sessions(sessions).await;
    let traffic = traffic?;
    ended.map(|()| Finding::Traffic(traffic))
}
