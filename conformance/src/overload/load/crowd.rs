//! More connections than one process may have open, held by several processes of this program.
//!
//! Each process takes an order on a line of its input, and answers once all its clients have
//! carried it out. The clients are well-behaved, so the run fails if even one is not served.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, stdin};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::time::sleep;

use super::context::{AT_ONCE, Load};
use super::dialer::Dialer;
use crate::bench::process::{allow_connections, usage};
use crate::client::Client;
use crate::overload::state::clean;
use crate::overload::{Error, Result};
use crate::wire::Publish;

const MAX_CLIENTS_PER_PROCESS: usize = 15_000;
const ROUND_PAUSE: Duration = Duration::from_secs(5);
const TOPIC: &str = "crowd";
/// Any other order is the payload of a broadcast to receive.
const PING: &str = "ping";
const DONE: &str = "done";

pub(super) async fn hold(load: &Load<'_>) -> Result<()> {
    let (before, start) = (usage(&load.state.pids)?.resident_bytes, Instant::now());
    let processes = load.count.div_ceil(MAX_CLIENTS_PER_PROCESS).max(load.state.mqtt.len());
    let first = |process| process * load.count / processes;
    let holders = (0..processes).map(|at| Holder::spawn(load, first(at), first(at + 1)));
    let mut holders = holders.collect::<Result<Vec<_>>>()?;
    await_answers(&mut holders).await?;
    load.longest("ms to connect and subscribe", start);
    load.add("processes", processes);
    let grown = usage(&load.state.pids)?.resident_bytes.saturating_sub(before);
    load.set("broker bytes per connection", (grown / load.count as u64) as f64);

    let mut publisher = load.client().await?;
    load.begin().await;
    let end = Instant::now() + load.state.duration;
    for round in 0.. {
        let start = Instant::now();
        order(&mut holders, PING).await?;
        load.longest("longest ms to ping all", start);

        let (start, payload) = (Instant::now(), format!("broadcast {round}"));
        publisher.publish(Publish::new(TOPIC, &*payload).qos(1)).await?;
        order(&mut holders, &payload).await?;
        load.longest("longest ms to reach all", start);
        load.add("broadcasts that reached all", 1);
        if Instant::now() + ROUND_PAUSE > end {
            break;
        }
        sleep(ROUND_PAUSE).await;
    }
    Ok(())
}

/// One process, as its parent sees it.
struct Holder {
    orders: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _child: Child,
}

impl Holder {
    fn spawn(load: &Load<'_>, first: usize, end: usize) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let patience = humantime::format_duration(load.state.patience);
        command.args(["crowd", &first.to_string(), &end.to_string(), &patience.to_string()]);
        command.args(load.state.mqtt.iter().map(ToString::to_string)).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (orders, answers) =
            child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        Ok(Self { orders, answers: BufReader::new(answers).lines(), _child: child })
    }
}

async fn order(holders: &mut [Holder], order: &str) -> Result<()> {
    for holder in &mut *holders {
        holder.orders.write_all(format!("{order}\n").as_bytes()).await?;
    }
    await_answers(holders).await
}

async fn await_answers(holders: &mut [Holder]) -> Result<()> {
    for holder in holders {
        let answer = holder.answers.next_line().await?.unwrap_or("a process has ended".into());
        if answer != DONE {
            return Err(Error::Unserved(answer));
        }
    }
    Ok(())
}

/// One process's share of the clients.
#[derive(Debug, clap::Args)]
#[group(id = "crowd")]
pub struct Args {
    first: usize,
    end: usize,
    #[arg(value_parser = humantime::parse_duration)]
    patience: Duration,
    #[arg(required = true)]
    nodes: Vec<SocketAddr>,
}

impl Args {
    /// Carries out orders until its input ends. An error is its last answer.
    pub async fn serve(&self) -> Result<()> {
        self.carry_out_orders().await.inspect_err(|error| println!("{error}"))
    }

    async fn carry_out_orders(&self) -> Result<()> {
        allow_connections((self.first..self.end).len())?;
        let dialer = Dialer::new(&self.nodes, self.patience);
        let joining = stream::iter(self.first..self.end).map(async |index| -> Result<Client> {
            let mut client = dialer.connect(clean(format!("crowd-{index}"))).await?;
            client.subscribe(TOPIC, 1).await?;
            Ok(client)
        });
        let mut clients: Vec<_> = joining.buffer_unordered(AT_ONCE).try_collect().await?;
        println!("{DONE}");
        let mut orders = BufReader::new(stdin()).lines();
        while let Some(order) = orders.next_line().await? {
            let all = stream::iter(&mut clients).map(Ok);
            all.try_for_each_concurrent(AT_ONCE, |client| carry_out(client, &order)).await?;
            println!("{DONE}");
        }
        Ok(())
    }
}

async fn carry_out(client: &mut Client, order: &str) -> Result<()> {
    if order == PING {
        return Ok(client.ping().await?);
    }
    match client.receive().await? {
        message if message.text() == order => Ok(()),
        other => Err(client.unexpected(other.into(), order).into()),
    }
}
