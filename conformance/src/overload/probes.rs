//! Well-behaved clients that ask for a little, again and again, and time the answer.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::latency::Probe;
use super::state::{clean, persistent};
use super::{Error, Preparing, Result, RunState};
use crate::client::Client;
use crate::wire::Publish;

/// One session would see only the shard, the threads and the node that happen to serve it.
const BYSTANDER_SESSIONS: usize = 16;

/// Sends QoS 1 messages to itself, through each of its persistent sessions in turn.
pub async fn bystander(state: &RunState, preparing: Preparing) {
    let mut clients = Vec::new();
    for index in 0..BYSTANDER_SESSIONS {
        clients.push(state.require(Probe::RoundTrip, subscribe(state, index).await));
    }
    drop(preparing);
    let round_trips = repeat(state, Probe::RoundTrip, async |turn| {
        let index = turn % BYSTANDER_SESSIONS;
        let mut client = match clients[index].take() {
            Some(client) => client,
            None => subscribe(state, index).await?,
        };
        let payload = turn.to_string();
        client.publish(Publish::new(format!("bystander/{index}"), &*payload).qos(1)).await?;
        // After a reconnection, the message of the failed turn may come first.
        while client.receive().await?.text() != payload {}
        clients[index] = Some(client);
        Ok(())
    });
    let timer = repeat(state, Probe::Timer, async |_| {
        sleep(Duration::from_millis(1)).await;
        Ok(())
    });
    tokio::join!(round_trips, timer);
}

async fn subscribe(state: &RunState, index: usize) -> Result<Client> {
    let mut client = state.connect(index, persistent(format!("bystander-{index}"))).await?;
    client.subscribe(format!("bystander/{index}"), 1).await?;
    Ok(client)
}

/// Logs in and checks the broker's health, each time on a new connection.
pub async fn newcomers(state: &RunState, preparing: Preparing) {
    drop(preparing);
    let logins = repeat(state, Probe::Login, async |turn| {
        Ok(state.connect(turn, clean(format!("newcomer-{turn}"))).await?.disconnect().await?)
    });
    let health = repeat(state, Probe::Health, async |turn| {
        timeout(state.patience, get(state.http[turn % state.http.len()], "/healthz")).await?
    });
    tokio::join!(logins, health);
}

/// Fails unless the answer is 200.
pub async fn get(address: SocketAddr, path: &str) -> Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;
    let mut status = String::new();
    BufReader::new(stream).read_line(&mut status).await?;
    match status.split(' ').nth(1) {
        Some("200") => Ok(()),
        _ => Err(Error::Unserved(format!("the answer was {:?}", status.trim()))),
    }
}

async fn repeat(state: &RunState, probe: Probe, mut once: impl AsyncFnMut(usize) -> Result<()>) {
    for turn in 0.. {
        state.require(probe, state.time(probe, once(turn)).await);
        if !state.pause(probe).await {
            break;
        }
    }
}
