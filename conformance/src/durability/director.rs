//! The course of a run: set up, inject faults under load, drain, judge, clean up.

use std::rc::Rc;
use std::time::Instant;

use futures_util::future::try_join_all;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::publisher::Publisher;
use super::stage::{POLL, Stage};
use super::subscriber::Subscriber;
use super::{Cue, Error, History, Report, check, retained};
use crate::client;

type Cues = mpsc::UnboundedSender<Cue>;

pub async fn direct(stage: Rc<Stage>, cues: &Cues) -> Result<Report, Error> {
    let seed = stage.options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let history = record(&stage, seed, cues).await;
    let cleaned = clean_up(&stage).await;
    Ok(Report {
        verdict: check(&history?),
        seed,
        faults: stage.faults_done.get(),
        broken_connections: stage.broken_connections.get(),
        cleanup_error: cleaned.err().map(|error| error.to_string()),
    })
}

async fn record(stage: &Rc<Stage>, seed: u64, cues: &Cues) -> Result<History, Error> {
    let (options, mut subscribers, mut publishers) = (&stage.options, Vec::new(), Vec::new());
    for (count, online) in [(options.online, true), (options.offline, false)] {
        for index in 0..count.into() {
            subscribers.push(Subscriber::join(stage, index, online).await?.run());
        }
    }
    for index in 0..options.publishers.get().into() {
        publishers.push(Publisher::join(stage, index).await?.run());
    }
    let publishing = async {
        let published = try_join_all(publishers).await?;
        let published = stage.published.get_or_init(|| published);
        Ok((published.clone(), retained::read(stage, published).await?))
    };
    let ((), (publishers, retained), subscribers) =
        tokio::try_join!(inject_faults(stage, seed, cues), publishing, try_join_all(subscribers))?;
    Ok(History { publishers, subscribers, retained, lost_sessions: stage.lost_sessions.take() })
}

async fn inject_faults(stage: &Stage, seed: u64, cues: &Cues) -> Result<(), Error> {
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 1..=stage.options.rounds {
        until_served(stage).await?;
        sleep(stage.options.interval.mul_f64(2.0 * random.f64())).await;
        let (done, result) = oneshot::channel();
        // If the caller has gone, the cue is dropped and `result` says so.
        let _ = cues.send(Cue::Fault(round, done));
        let result = result.await.unwrap_or_else(|gone| Err(gone.into()));
        result.map_err(|cause| Error::Fault { round, cause })?;
        stage.faults_done.set(round);
    }
    until_served(stage).await?;
    sleep(stage.options.interval).await;
    stage.publishing.set(false);
    Ok(())
}

/// Waits until every publisher has had a new acknowledgement.
async fn until_served(stage: &Stage) -> Result<(), Error> {
    // Acknowledgements that a dead broker left in a socket show nothing.
    sleep(POLL).await;
    stage.served.iter().for_each(|served| served.set(false));
    let start = Instant::now();
    while let Some(index) = stage.served.iter().position(|served| !served.get()) {
        stage.allow(start, || format!("publisher {index} got no acknowledgement"))?;
        sleep(POLL).await;
    }
    Ok(())
}

async fn clean_up(stage: &Stage) -> client::Result<()> {
    let client_ids = stage.client_ids.take();
    for client_id in &client_ids {
        stage.connect_clean(client_id).await?.disconnect().await?;
    }
    if client_ids.is_empty() { Ok(()) } else { retained::clear(stage).await }
}
