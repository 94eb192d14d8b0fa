//! Numbered messages to persistent sessions, and the check that none that was acknowledged is lost.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::latency::Probe;
use super::state::persistent;
use super::{Preparing, Result, RunState};
use crate::client::Client;
use crate::durability::{History, MessageId, Published, Received, Verdict, check, is_complete};
use crate::wire::{Ack, Packet, Publish};

const SUBSCRIBERS: [(&str, bool); 4] =
    [("online-0", true), ("online-1", true), ("offline-0", false), ("offline-1", false)];
/// The QoS of each publisher.
const PUBLISHERS: [u8; 3] = [1, 2, 1];
const LARGE_PUBLISHER: usize = 2;
const LARGE_BYTES: usize = 4 << 20;
/// A subscriber looks at what it has got whenever the broker has been silent for this long.
const SILENCE: Duration = Duration::from_millis(250);

/// `None` if a subscriber could not read its queue to the end, so that loss cannot be told.
pub async fn run(state: &RunState, preparing: Preparing) -> Option<Verdict> {
    let mut subscribers = Vec::new();
    for (index, (name, online)) in SUBSCRIBERS.into_iter().enumerate() {
        subscribers.push(state.require(name, Subscriber::join(state, index, name, online).await)?);
    }
    let mut publishers = Vec::new();
    for index in 0..PUBLISHERS.len() {
        let client = state.connect(index + 1, persistent(format!("numbered-{index}"))).await;
        publishers.push(publish(state, index, state.require("numbered publisher", client)?));
    }
    drop(preparing);

    let published = OnceCell::new();
    let publishing = async { published.set(join_all(publishers).await) };
    let receiving = join_all(subscribers.iter_mut().map(|each| each.receive(state, &published)));
    let (_, finished) = tokio::join!(publishing, receiving);
    finished.into_iter().collect::<Option<()>>()?;

    let mut history = History { publishers: published.into_inner()?, ..History::default() };
    for Subscriber { received, lost_session, .. } in subscribers {
        history.lost_sessions.extend(lost_session.then(|| received.client_id.clone()));
        history.subscribers.push(received);
    }
    Some(check(&history))
}

/// Stops at its first failure, which fails the run.
async fn publish(state: &RunState, publisher: usize, mut client: Client) -> Published {
    let mut history = Published { qos: PUBLISHERS[publisher], ..Published::default() };
    let is_large = publisher == LARGE_PUBLISHER;
    let pace = if is_large { Probe::LargePublish } else { Probe::RoundTrip };
    loop {
        let id = MessageId { publisher, sequence: history.acknowledged.len() };
        let message = Publish::new(format!("numbered/{publisher}"), payload(id)).qos(history.qos);
        let sending = client.publish(message);
        let sent = if is_large { state.time(pace, sending).await } else { sending.await };
        history.acknowledged.push(sent.is_ok());
        let sent =
            state.require(format!("numbered publisher {publisher}"), sent.map_err(Into::into));
        if sent.is_none() || !state.pause(pace).await {
            return history;
        }
    }
}

fn payload(id: MessageId) -> Vec<u8> {
    let is_large = id.publisher == LARGE_PUBLISHER;
    id.payload().repeat(if is_large { LARGE_BYTES / MessageId::PAYLOAD_BYTES } else { 1 })
}

struct Subscriber {
    index: usize,
    client: Option<Client>,
    received: Received,
    lost_session: bool,
    /// QoS 2 packet ids that await PUBREL. A PUBLISH with one of them is a resend [MQTT-4.3.3-10].
    unreleased: HashSet<u16>,
}

impl Subscriber {
    async fn join(state: &RunState, index: usize, name: &str, online: bool) -> Result<Self> {
        let mut client = state.connect(index, persistent(name)).await?;
        client.subscribe("numbered/#", 2).await?;
        let mut subscriber = Self::new(index, name);
        if online {
            subscriber.client = Some(client);
        } else {
            client.disconnect().await?;
        }
        Ok(subscriber)
    }

    fn new(index: usize, name: &str) -> Self {
        let received = Received { client_id: name.into(), ..Received::default() };
        Self { index, client: None, received, lost_session: false, unreleased: HashSet::new() }
    }

    /// One that is dropped fails the run. It still returns at the end, to see if anything is lost.
    async fn receive(&mut self, state: &RunState, all: &OnceCell<Vec<Published>>) -> Option<()> {
        let name = self.received.client_id.clone();
        loop {
            if let Some(published) = all.get() {
                return state.require(&name, self.drain(state, published).await);
            }
            let Some(mut client) = self.client.take() else {
                tokio::time::sleep(SILENCE).await;
                continue;
            };
            self.client = state.require(&name, self.step(&mut client).await).map(|_| client);
        }
    }

    /// Reads until it has every acknowledged message, or no message has come for too long.
    async fn drain(&mut self, state: &RunState, published: &[Published]) -> Result<()> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => {
                let client =
                    state.connect(self.index, persistent(&self.received.client_id)).await?;
                self.lost_session = !client.connack.session_present;
                client
            }
        };
        let mut last_heard = Instant::now();
        loop {
            if self.step(&mut client).await? {
                last_heard = Instant::now();
            } else if is_complete(published, &self.received)
                || last_heard.elapsed() > state.patience
            {
                return Ok(());
            }
        }
    }

    /// Whether a packet came.
    async fn step(&mut self, client: &mut Client) -> Result<bool> {
        let Some(packet) = client.recv_within(SILENCE).await? else { return Ok(false) };
        match packet {
            Packet::Publish(message) => {
                let answer = if message.qos == 2 { Packet::Pubrec } else { Packet::Puback };
                client.queue(answer(Ack::new(message.id)));
                self.record(&message);
            }
            Packet::Pubrel(ack) => {
                self.unreleased.remove(&ack.id);
                client.queue(Packet::Pubcomp(Ack::new(ack.id)));
            }
            other => return Err(client.unexpected(other, "PUBLISH or PUBREL").into()),
        }
        Ok(true)
    }

    fn record(&mut self, message: &Publish) {
        if message.qos == 2 && !self.unreleased.insert(message.id) {
            return;
        }
        let id = message.payload.get(..MessageId::PAYLOAD_BYTES).and_then(MessageId::from_payload);
        match id.filter(|&id| payload(id) == message.payload) {
            Some(id) => self.received.deliveries.push(id),
            None => self.received.corrupt += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::overload::Report;

    /// Each publisher had three messages acknowledged, and `forge` changes what then arrives.
    fn report(forge: impl FnOnce(&mut Vec<Vec<u8>>)) -> Report {
        let ids = |publisher| (0..3).map(move |sequence| MessageId { publisher, sequence });
        let mut payloads = (0..PUBLISHERS.len()).flat_map(ids).map(payload).collect();
        forge(&mut payloads);
        let mut subscriber = Subscriber::new(0, "a");
        for payload in payloads {
            subscriber.record(&Publish::new("numbered", payload).qos(1));
        }
        let published = |qos| Published { qos, acknowledged: vec![true; 3], ..Default::default() };
        let history = History {
            publishers: PUBLISHERS.map(published).into(),
            subscribers: vec![subscriber.received],
            ..History::default()
        };
        Report { traffic: Some(check(&history)), ..Report::default() }
    }

    #[test]
    fn a_gap_fails_the_run() {
        assert!(report(|_| {}).passed());
        let report = report(|payloads| drop(payloads.remove(4)));
        assert!(!report.passed());
        assert!(report.to_string().contains("a never got message 1 of publisher 1 (QoS 2)"));
    }

    #[test]
    fn a_large_message_that_is_cut_short_is_lost() {
        let verdict = report(|payloads| payloads[8].truncate(LARGE_BYTES / 2)).traffic.unwrap();
        assert_eq!((verdict.lost.count, verdict.corrupt.count), (1, 1));
    }

    #[test]
    fn a_run_whose_loss_is_unknown_fails() {
        assert!(!Report::default().passed());
    }
}
