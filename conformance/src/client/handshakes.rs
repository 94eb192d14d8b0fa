//! Whole exchanges. Each fills in a packet identifier left at 0, and leaves unrelated packets for later.

use std::collections::HashSet;

use super::{Client, ErrorKind, Result};
use crate::wire::{Ack, Packet, Publish, Reason, Suback, Subscribe, Unsubscribe, Version};

/// MQTT 3 has no way to announce a window, and this is the smallest that is common.
const MQTT3_WINDOW: u16 = 20;
const MAX_WINDOW: u16 = 1024;
const BATCH_BYTES: usize = 64 * 1024;

impl Client {
    /// Subscribes, and returns the granted QoS. A refusal is an error.
    pub async fn subscribe(&mut self, filter: impl Into<String>, options: u8) -> Result<u8> {
        let suback = self.subscribe_with(Subscribe::new(filter, options)).await?;
        match suback.reasons[..] {
            [granted @ 0..=2] => Ok(granted),
            [reason] => Err(self.error(ErrorKind::Refused(reason), "a granted subscription")),
            _ => Err(self.unexpected(Packet::Suback(suback), "one reason code")),
        }
    }

    /// Sends any SUBSCRIBE and returns its SUBACK, whatever that says.
    pub async fn subscribe_with(&mut self, subscribe: Subscribe) -> Result<Suback> {
        let id = self.id_or_next(subscribe.id);
        self.queue(subscribe.id(id));
        match self.recv_where("SUBACK", |packet| matches!(packet, Packet::Suback(_))).await? {
            Packet::Suback(suback) if suback.id == id => Ok(suback),
            other => Err(self.unexpected(other, &format!("SUBACK id={id}"))),
        }
    }

    pub async fn unsubscribe(&mut self, filter: impl Into<String>) -> Result<Suback> {
        self.unsubscribe_with(Unsubscribe::new(filter)).await
    }

    /// Sends any UNSUBSCRIBE and returns its UNSUBACK, whatever that says.
    pub async fn unsubscribe_with(&mut self, unsubscribe: Unsubscribe) -> Result<Suback> {
        let id = self.id_or_next(unsubscribe.id);
        self.queue(unsubscribe.id(id));
        match self.recv_where("UNSUBACK", |packet| matches!(packet, Packet::Unsuback(_))).await? {
            Packet::Unsuback(unsuback) if unsuback.id == id => Ok(unsuback),
            other => Err(self.unexpected(other, &format!("UNSUBACK id={id}"))),
        }
    }

    /// Publishes and completes the handshake of its QoS. A refusal is an error.
    pub async fn publish(&mut self, publish: Publish) -> Result<()> {
        match self.try_publish(publish).await? {
            0..0x80 => Ok(()),
            reason => Err(self.error(ErrorKind::Refused(reason), "an accepted PUBLISH")),
        }
    }

    /// Publishes, and returns the reason code of the PUBACK or PUBREC; 0 for QoS 0.
    pub async fn try_publish(&mut self, publish: Publish) -> Result<u8> {
        let qos = publish.qos;
        if qos == 0 {
            return self.send(publish).await.map(|()| 0);
        }
        let id = self.id_or_next(publish.id);
        self.queue(publish.id(id));
        if qos == 1 {
            return Ok(self.expect_puback(id).await?.reason);
        }
        let reason = self.expect_pubrec(id).await?.reason;
        if reason < 0x80 {
            self.queue(Packet::Pubrel(Ack::new(id)));
            self.expect_pubcomp(id).await?;
        }
        Ok(reason)
    }

    /// Publishes many messages with a full window, and returns once all are acknowledged.
    pub async fn publish_all(&mut self, messages: impl IntoIterator<Item = Publish>) -> Result<()> {
        let unannounced = if self.version == Version::V5 { MAX_WINDOW } else { MQTT3_WINDOW };
        let window =
            self.connack.properties.receive_maximum().unwrap_or(unannounced).min(MAX_WINDOW);
        let mut inflight = HashSet::new();
        for mut message in messages {
            if message.qos > 0 {
                while inflight.len() >= window.into() {
                    self.settle_one(&mut inflight).await?;
                }
                message.id = self.next_id();
                inflight.insert(message.id);
            }
            self.queue(message);
            if self.output.len() >= BATCH_BYTES {
                self.flush().await?;
            }
        }
        while !inflight.is_empty() {
            self.settle_one(&mut inflight).await?;
        }
        self.flush().await
    }

    async fn settle_one(&mut self, inflight: &mut HashSet<u16>) -> Result<()> {
        let is_ack = |packet: &Packet| {
            matches!(packet, Packet::Puback(_) | Packet::Pubrec(_) | Packet::Pubcomp(_))
        };
        match self.recv_where("an acknowledgement", is_ack).await? {
            Packet::Puback(ack) | Packet::Pubrec(ack) if ack.reason >= 0x80 => {
                return Err(self.error(ErrorKind::Refused(ack.reason), "an accepted PUBLISH"));
            }
            Packet::Pubrec(ack) if inflight.contains(&ack.id) => {
                self.queue(Packet::Pubrel(Ack::new(ack.id)))
            }
            Packet::Puback(ack) | Packet::Pubcomp(ack) if inflight.remove(&ack.id) => {}
            other => {
                return Err(self.unexpected(other, "an acknowledgement of a message in flight"));
            }
        }
        Ok(())
    }

    /// The next message, after completing the handshake of its QoS.
    pub async fn receive(&mut self) -> Result<Publish> {
        let message = self.expect_publish().await?;
        self.acknowledge(&message).await?;
        Ok(message)
    }

    /// The next message, not acknowledged.
    pub async fn expect_publish(&mut self) -> Result<Publish> {
        match self.recv_where("PUBLISH", |packet| matches!(packet, Packet::Publish(_))).await? {
            Packet::Publish(message) => Ok(message),
            other => Err(self.unexpected(other, "PUBLISH")),
        }
    }

    /// Completes the handshake for a received message.
    pub async fn acknowledge(&mut self, message: &Publish) -> Result<()> {
        let ack = Ack::new(message.id);
        match message.qos {
            0 => Ok(()),
            1 => self.send(Packet::Puback(ack)).await,
            _ => {
                self.queue(Packet::Pubrec(ack.clone()));
                self.expect_pubrel(message.id).await?;
                self.send(Packet::Pubcomp(ack)).await
            }
        }
    }

    /// The next `count` messages, acknowledged in batches.
    pub async fn receive_many(&mut self, count: usize) -> Result<Vec<Publish>> {
        let mut messages = Vec::new();
        self.receive_each(count, |message| messages.push(message)).await?;
        Ok(messages)
    }

    /// Like [`Client::receive_many`], without keeping the messages.
    pub async fn receive_each(
        &mut self,
        count: usize,
        mut each: impl FnMut(Publish),
    ) -> Result<()> {
        let (mut received, mut unreleased) = (0, HashSet::new());
        while received < count || !unreleased.is_empty() {
            let wanted = |packet: &Packet| match packet {
                Packet::Publish(_) => received < count,
                other => matches!(other, Packet::Pubrel(_)),
            };
            let next = self.recv_where("PUBLISH or PUBREL", wanted).await;
            match next.map_err(|error| {
                self.error(error.kind, &format!("{count} messages ({received} came)"))
            })? {
                Packet::Publish(message) => {
                    if message.qos == 1 {
                        self.queue(Packet::Puback(Ack::new(message.id)));
                    } else if message.qos == 2 {
                        unreleased.insert(message.id);
                        self.queue(Packet::Pubrec(Ack::new(message.id)));
                    }
                    received += 1;
                    each(message);
                }
                Packet::Pubrel(ack) => {
                    unreleased.remove(&ack.id);
                    self.queue(Packet::Pubcomp(Ack::new(ack.id)));
                }
                other => return Err(self.unexpected(other, "PUBLISH or PUBREL")),
            }
        }
        self.flush().await
    }

    /// A round trip: the broker has read all that was sent before it.
    pub async fn ping(&mut self) -> Result<()> {
        self.queue(Packet::Pingreq);
        self.recv_where("PINGRESP", |packet| *packet == Packet::Pingresp).await.map(drop)
    }

    /// Sends a normal DISCONNECT, and waits until the broker has closed its side.
    pub async fn disconnect(self) -> Result<()> {
        self.disconnect_with(Reason::default()).await
    }

    pub async fn disconnect_with(mut self, reason: Reason) -> Result<()> {
        self.send(Packet::Disconnect(reason)).await?;
        self.hang_up().await
    }

    /// Closes without a DISCONNECT, and waits until the broker has closed its side.
    pub async fn hang_up(mut self) -> Result<()> {
        // This fails when the broker was the first to close, which is just as good.
        let _ = tokio::time::timeout(
            self.timeout,
            tokio::io::AsyncWriteExt::shutdown(&mut self.stream),
        )
        .await;
        self.until_closed().await.map(drop)
    }

    fn id_or_next(&mut self, id: u16) -> u16 {
        if id == 0 { self.next_id() } else { id }
    }
}

macro_rules! expect_acks {
    ($($method:ident $variant:ident $name:literal,)*) => {
        impl Client {$(
            #[doc = concat!("The next ", $name, ", which must be for `id`.")]
            pub async fn $method(&mut self, id: u16) -> Result<Ack> {
                match self.recv_where($name, |packet| matches!(packet, Packet::$variant(_))).await? {
                    Packet::$variant(ack) if ack.id == id => Ok(ack),
                    other => Err(self.unexpected(other, &format!("{} id={id}", $name))),
                }
            }
        )*}
    };
}

expect_acks! {
    expect_puback Puback "PUBACK",
    expect_pubrec Pubrec "PUBREC",
    expect_pubrel Pubrel "PUBREL",
    expect_pubcomp Pubcomp "PUBCOMP",
}
