//! Messages for which the broker has very many subscribers to serve, or to choose from.

use std::iter::repeat_n;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::context::{Load, SECOND};
use crate::bench::process::usage;
use crate::client::Client;
use crate::overload::Result;
use crate::overload::state::{clean, persistent};
use crate::wire::Publish;

const PAYLOAD: [u8; 64] = [0; 64];
/// Few, so that the broker cannot spread the cost of choosing a member over a large batch.
const JOBS_AT_ONCE: usize = 20;

pub async fn abandoned(load: &Load<'_>) -> Result<()> {
    load.abandon_sessions(load.count).await?;
    let round = async |_| {
        let broadcasts = repeat_n(Publish::new(load.topic(), PAYLOAD), 100);
        load.time("longest ms for 100", load.publish(broadcasts)).await
    };
    load.misbehave(load.repeat(1, 10 * SECOND, round)).await
}

pub async fn broadcast(load: &Load<'_>) -> Result<()> {
    let subscribe = async |index| load.subscriber(clean(load.id(index)), load.topic(), 1).await;
    let subscribers = load.for_each(load.count, subscribe).await?;
    let round = async |_| load.publish(repeat_n(Publish::new(load.topic(), PAYLOAD), 10)).await;
    let receiving = receive(load, subscribers, || load.add("delivered", 1));
    load.misbehave(async { tokio::join!(receiving, load.repeat(1, 2 * SECOND, round)) }).await
}

/// All of the broker's CPU time is put down to the jobs, so that figure needs this load alone.
pub async fn group(load: &Load<'_>) -> Result<()> {
    let filter = format!("$share/workers/{}", load.topic());
    let join = async |index| load.subscriber(persistent(load.id(index)), &filter, 1).await;
    let members = load.for_each(load.count, join).await?;
    let done = Semaphore::new(0);
    let job = Publish::new(load.topic(), PAYLOAD).qos(1);
    let (jobs, cpu) = ("jobs", "broker CPU ms");
    let round = async |_| {
        let mut client = load.client().await?;
        let before = usage(&load.state.pids)?.cpu;
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < SECOND {
            client.publish_all(repeat_n(job.clone(), JOBS_AT_ONCE)).await?;
            let taken =
                timeout(load.state.patience, done.acquire_many(JOBS_AT_ONCE as u32)).await?;
            taken.expect("it is never closed").forget();
            count += JOBS_AT_ONCE;
        }
        load.add(cpu, usage(&load.state.pids)?.cpu.saturating_sub(before).as_millis() as usize);
        load.add(jobs, count);
        load.set("broker CPU µs per job", 1000.0 * load.get(cpu) / load.get(jobs));
        Ok(())
    };
    let working = receive(load, members, || done.add_permits(1));
    let publishing = load.repeat(1, Duration::from_millis(10), round);
    load.misbehave(async { tokio::join!(working, publishing) }).await
}

/// These subscribers do nothing wrong, so the run fails if the broker drops one.
async fn receive(load: &Load<'_>, clients: Vec<Client>, on_message: impl Fn()) {
    let receive = async |mut client: Client| -> Result<()> {
        client.timeout += load.state.duration;
        loop {
            client.receive().await?;
            on_message();
        }
    };
    let subscriber = async |client| load.state.require(load.topic(), receive(client).await);
    join_all(clients.into_iter().map(&subscriber)).await;
}
