//! The course of a run: set up, inject faults under load, drain, judge, clean up.

use std::rc::Rc;
use std::time::Instant;

use futures_util::future::try_join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::publisher::Publisher;
use super::state::{POLL, RunState};
use super::subscriber::Subscriber;
use super::{Error, History, Report, Request, check, retained};
use crate::client;

type RequestSender = mpsc::UnboundedSender<Request>;

pub async fn run(state: Rc<RunState>, requests: &RequestSender) -> Result<Report, Error> {
    let seed = state.options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let history = record(&state, seed, requests).await;
    let cleaned = clean_up(&state).await;
    Ok(Report {
        verdict: check(&history?),
        seed,
        faults: state.faults_done.get(),
        broken_connections: state.broken_connections.get(),
        cleanup_error: cleaned.err().map(|error| error.to_string()),
    })
}

async fn record(
    state: &Rc<RunState>,
    seed: u64,
    requests: &RequestSender,
) -> Result<History, Error> {
    let (options, mut subscribers, mut publishers) = (&state.options, Vec::new(), Vec::new());
    for (count, online) in [(options.online, true), (options.offline, false)] {
        for index in 0..count.into() {
            subscribers.push(Subscriber::join(state, index, online).await?.run());
        }
    }
    for index in 0..options.publishers.get().into() {
        publishers.push(Publisher::join(state, index).await?.run());
    }
    let publishing = async {
        let published = try_join_all(publishers).await?;
        let published = state.published.get_or_init(|| published);
        Ok((published.clone(), retained::read(state, published).await?))
    };
    let ((), (publishers, retained), subscribers) = tokio::try_join!(
        inject_faults(state, seed, requests),
        publishing,
        try_join_all(subscribers)
    )?;
    Ok(History { publishers, subscribers, retained, lost_sessions: state.lost_sessions.take() })
}

async fn inject_faults(state: &RunState, seed: u64, requests: &RequestSender) -> Result<(), Error> {
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 1..=state.options.rounds {
        until_served(state).await?;
        sleep(state.options.interval.mul_f64(2.0 * random.f64())).await;
        let (done, result) = oneshot::channel();
        // If the caller has gone, the request is dropped and `result` says so.
        let _ = requests.send(Request::Fault(round, done));
        let result = result.await.unwrap_or_else(|gone| Err(gone.into()));
        result.map_err(|cause| Error::Fault { round, cause })?;
        state.faults_done.set(round);
    }
    until_served(state).await?;
    sleep(state.options.interval).await;
    state.publishing.set(false);
    Ok(())
}

/// Waits until every publisher has had a new acknowledgement.
async fn until_served(state: &RunState) -> Result<(), Error> {
    // Acknowledgements that a dead broker left in a socket show nothing.
    sleep(POLL).await;
    state.served.iter().for_each(|served| served.set(false));
    let start = Instant::now();
    while let Some(index) = state.served.iter().position(|served| !served.get()) {
        state.check_recovery_time(start, || format!("publisher {index} got no acknowledgement"))?;
        sleep(POLL).await;
    }
    Ok(())
}

async fn clean_up(state: &RunState) -> client::Result<()> {
    let client_ids = state.client_ids.take();
    for client_id in &client_ids {
        state.connect_clean(client_id).await?.disconnect().await?;
    }
    if client_ids.is_empty() { Ok(()) } else { retained::clear(state).await }
}
