//! A client inside a case. It keeps to the broker's limits, and turns surprises into verdicts.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::preflight::Preflight;
use super::verdict::{Verdict, ensure, same, skip_unless};
use crate::client::Client;
use crate::wire::{Packet, Publish, Subscribe};

/// How long to listen for what must not come. Too short a wait can miss a fault, but never invents one.
pub(super) const QUIET: Duration = Duration::from_millis(500);
/// More than any case publishes.
const MAX_GATHERED: usize = 1000;

pub(super) struct Peer<'a> {
    client: Client,
    preflight: &'a Preflight<'a>,
}

impl<'a> Peer<'a> {
    pub fn new(client: Client, preflight: &'a Preflight<'a>) -> Self {
        Self { client, preflight }
    }

    pub async fn send(&mut self, packet: impl Into<Packet>) -> Verdict {
        let packet = packet.into();
        self.preflight.admit(&packet)?;
        Ok(self.client.send(packet).await?)
    }

    pub async fn publish(&mut self, message: Publish) -> Verdict {
        self.preflight.admit(&message.clone().into())?;
        Ok(self.client.publish(message).await?)
    }

    pub async fn subscribe(&mut self, filter: impl Into<String>, options: u8) -> Verdict {
        self.subscribe_all(Subscribe::new(filter, options)).await
    }

    /// A broker may refuse any filter or grant a lower QoS. The case is then skipped.
    pub async fn subscribe_all(&mut self, subscribe: Subscribe) -> Verdict {
        self.preflight.admit(&subscribe.clone().into())?;
        let suback = self.client.subscribe_with(subscribe.clone()).await?;
        same("the number of SUBACK codes", suback.reasons.len(), subscribe.filters.len())?;
        let asked = subscribe.filters.iter().map(|(_, options)| options & 3);
        let answers = suback.reasons.iter().copied().zip(asked);
        for (granted, asked) in answers.clone().filter(|(granted, _)| *granted < 0x80) {
            ensure(granted <= asked, format!("at most QoS {asked}, but {granted} was granted"))?;
        }
        for (code, asked) in answers {
            skip_unless(code < 0x80, &format!("the broker refuses a filter with {code:#04x}"))?;
            skip_unless(code == asked, &format!("the broker grants only QoS {code}"))?;
        }
        Ok(())
    }

    /// The next message, which must have this payload. It is acknowledged.
    pub async fn expect(&mut self, payload: &str) -> Verdict<Publish> {
        let message = self.expect_unacknowledged(payload).await?;
        self.acknowledge(&message).await?;
        Ok(message)
    }

    pub async fn expect_unacknowledged(&mut self, payload: &str) -> Verdict<Publish> {
        let message = self.expect_publish().await.map_err(|mut error| {
            error.expected = format!("the message {payload:?}");
            error
        })?;
        same("the next message", message.text(), payload)?;
        Ok(message)
    }

    /// These messages in this order, and no more.
    pub async fn expect_only(&mut self, payloads: &[&str]) -> Verdict {
        for payload in payloads {
            self.expect(payload).await?;
        }
        self.expect_nothing().await
    }

    /// These messages in any order, and no more. The standard orders only one topic at one QoS.
    pub async fn expect_unordered(&mut self, payloads: &[&str]) -> Verdict {
        let messages = self.receive_many(payloads.len()).await?;
        let mut found: Vec<_> = messages.iter().map(Publish::text).collect();
        let mut expected = payloads.to_vec();
        found.sort();
        expected.sort_unstable();
        same("the messages", found, expected)?;
        self.expect_nothing().await
    }

    /// One message, and all that follow until there is a pause. None is acknowledged.
    pub async fn gather(&mut self) -> Verdict<Vec<Publish>> {
        let mut messages = vec![self.expect_publish().await?];
        while let Some(packet) = self.recv_within(QUIET).await? {
            let Packet::Publish(message) = packet else {
                return Err(self.unexpected(packet, "PUBLISH").into());
            };
            ensure(messages.len() < MAX_GATHERED, "the messages to end")?;
            messages.push(message);
        }
        Ok(messages)
    }

    pub fn expect_session(&self, present: bool) -> Verdict {
        same("Session Present", self.connack.session_present, present)
    }

    /// The connection works, and nothing more arrives.
    pub async fn expect_nothing(&mut self) -> Verdict {
        self.ping().await?;
        Ok(self.expect_silence(QUIET).await?)
    }

    /// Disconnects normally, once the broker has read all that was sent.
    pub async fn leave(mut self) -> Verdict {
        self.ping().await?;
        Ok(self.client.disconnect().await?)
    }

    /// Closes without DISCONNECT, once the broker has read all that was sent.
    pub async fn vanish(mut self) -> Verdict {
        self.ping().await?;
        Ok(self.client.hang_up().await?)
    }

    pub fn into_client(self) -> Client {
        self.client
    }
}

impl Deref for Peer<'_> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Peer<'_> {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}
