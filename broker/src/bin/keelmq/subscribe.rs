//! `keelmq sub`. A message is acknowledged only after it is printed, so a persistent session
//! keeps whatever was not.

use std::collections::HashSet;
use std::io::{self, Write};
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use clap::Args;
use keelmq::Config;
use keelmq_protocol::{
    Ack, Filter, Packet, PacketId, Publish, QoS, SubAck, Subscribe, SubscriptionOptions,
};
use tokio::time::{Instant, timeout, timeout_at};

use crate::client::{self, Client};
use crate::error::Error;

/// How long the QoS 2 handshakes of printed messages may delay the exit.
const QOS2_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Options {
    /// A topic filter; may be repeated
    #[arg(short = 't', long = "topic", required = true, value_name = "FILTER")]
    #[arg(value_parser = filter)]
    filters: Vec<String>,

    /// Print the topic before each message
    #[arg(short, long)]
    verbose: bool,

    /// Exit after this many messages
    #[arg(short = 'C', long)]
    count: Option<NonZeroU64>,

    /// Exit after this long, with status 27
    #[arg(short = 'W', long, value_name = "SECONDS")]
    timeout: Option<NonZeroU32>,

    /// Keep the session on exit, so that the broker queues QoS 1 and 2 messages for the next run
    #[arg(long, alias = "disable-clean-session", requires = "id")]
    persistent: bool,

    #[command(flatten)]
    client: client::Options,
}

pub async fn subscribe(config: &Config, options: Options) -> Result<(), Error> {
    let wait = options.timeout.map(|secs| Duration::from_secs(secs.get().into()));
    let deadline = wait.map(|wait| Instant::now() + wait);
    let connect = async { Ok(Client::connect(config, &options.client, options.persistent).await?) };
    let (client, _) = until(deadline, connect).await?;

    let mut subscriber = Subscriber {
        client,
        options: &options,
        wanted: options.count.map_or(u64::MAX, NonZeroU64::get),
        subscribed: false,
        unreleased: HashSet::new(),
    };
    let result = until(deadline, subscriber.listen()).await;
    _ = timeout(QOS2_TIMEOUT, subscriber.complete_qos2()).await;
    subscriber.client.close().await;
    result
}

async fn until<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.unwrap_or(Err(Error::TimedOut)),
        None => work.await,
    }
}

struct Subscriber<'a> {
    client: Client,
    options: &'a Options,
    /// Messages still to print. Later ones are neither printed nor acknowledged.
    wanted: u64,
    subscribed: bool,
    /// QoS 2 messages that are printed and await their PUBREL.
    unreleased: HashSet<PacketId>,
}

impl Subscriber<'_> {
    async fn listen(&mut self) -> Result<(), Error> {
        let requested = SubscriptionOptions { qos: self.options.client.qos, ..Default::default() };
        let filters =
            self.options.filters.iter().map(|filter| (filter.as_str(), requested)).collect();
        let subscribe = Subscribe { id: PacketId::MIN, subscription_id: None, filters };
        self.client.send(&Packet::Subscribe(subscribe));
        while self.wanted > 0 || !self.subscribed {
            self.step().await?;
        }
        Ok(())
    }

    async fn complete_qos2(&mut self) -> Result<(), Error> {
        self.wanted = 0;
        while !self.unreleased.is_empty() {
            self.step().await?;
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<(), Error> {
        let frame = self.client.receive().await?;
        match Packet::decode(&frame, self.client.version).map_err(client::Error::from)? {
            Packet::Publish(publish) if self.wanted > 0 => self.deliver(&publish)?,
            Packet::Publish(_) => {}
            // An id that is not known here was printed by an earlier run.
            Packet::PubRel(Ack { id, .. }) => {
                self.unreleased.remove(&id);
                self.client.send(&Packet::PubComp(Ack::new(id)));
            }
            Packet::SubAck(suback) => self.check_grants(&suback)?,
            other => return Err(client::Error::Unexpected(other.name()).into()),
        }
        Ok(())
    }

    fn deliver(&mut self, publish: &Publish) -> Result<(), Error> {
        // A QoS 2 message that comes again before its PUBREL is the same message [MQTT-4.3.3-10].
        if publish.id.is_none_or(|id| !self.unreleased.contains(&id)) {
            self.print(publish).map_err(Error::Output)?;
            self.wanted -= 1;
        }
        match (publish.id, publish.qos) {
            (None, _) => {}
            (Some(id), QoS::ExactlyOnce) => {
                self.unreleased.insert(id);
                self.client.send(&Packet::PubRec(Ack::new(id)));
            }
            (Some(id), _) => self.client.send(&Packet::PubAck(Ack::new(id))),
        }
        Ok(())
    }

    fn print(&self, publish: &Publish) -> io::Result<()> {
        let line = match self.options.verbose {
            true => [publish.topic.as_bytes(), b" ", publish.payload, b"\n"].concat(),
            false => [publish.payload, b"\n"].concat(),
        };
        let mut out = io::stdout().lock();
        out.write_all(&line)?;
        out.flush()
    }

    fn check_grants(&mut self, suback: &SubAck) -> Result<(), client::Error> {
        self.subscribed = true;
        let mut answers = self.options.filters.iter().zip(&suback.reasons);
        answers.find(|(_, reason)| reason.is_error()).map_or(Ok(()), |(filter, &reason)| {
            let what = format!("the subscription to {filter:?}");
            Err(client::Error::refused(what, reason, suback.reason_string))
        })
    }
}

fn filter(text: &str) -> Result<String, &'static str> {
    Filter::parse(text).map(|_| text.into()).map_err(|violation| violation.detail)
}
