//! What each scenario asks of a broker.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

/// One fixed pattern of clients and traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// 16 pairs, QoS 0, window 256
    Firehose,
    /// 1 publisher to 200 subscribers, QoS 0, window 64
    FanOut,
    /// 1,000 publishers to one persistent wildcard subscriber, QoS 1, window 1
    Fleet,
    /// Fleet with 1 KiB payloads
    #[serde(rename = "fleet-1k")]
    #[value(name = "fleet-1k")]
    Fleet1k,
    /// 16 pairs with persistent subscribers, QoS 1, window 64
    #[serde(rename = "durable-1")]
    #[value(name = "durable-1")]
    Durable1,
    /// Durable-1 with 1 KiB payloads
    #[serde(rename = "durable-1-1k")]
    #[value(name = "durable-1-1k")]
    Durable1With1k,
    /// Durable-1 with 4 KiB payloads
    #[serde(rename = "durable-1-4k")]
    #[value(name = "durable-1-4k")]
    Durable1With4k,
    /// 16 pairs with persistent subscribers, QoS 2, window 64
    #[serde(rename = "durable-2")]
    #[value(name = "durable-2")]
    Durable2,
    /// 1 publisher to 200 persistent subscribers, QoS 1, window 64
    DurableFanOut,
    /// 1 publisher to 100 persistent subscribers, 16 KiB payloads, QoS 1, window 8
    #[serde(rename = "durable-fan-out-16k")]
    #[value(name = "durable-fan-out-16k")]
    DurableFanOut16k,
    /// 500 pairs with persistent subscribers, QoS 1, window 2
    Crowd,
    /// 16 publishers to a shared subscription with 4 persistent members, QoS 1, window 64
    Group,
    /// 100 pairs with offline subscribers, 4 KiB payloads, QoS 1, window 16: acknowledgements
    Backlog,
    /// One persistent subscriber reads what 16 publishers have left in a stream of site/#, QoS 1
    Replay,
    /// One pair, QoS 0, window 1: median latency
    Ping,
    /// One pair with a persistent subscriber, QoS 1, window 1: median latency
    DurablePing,
    /// One client subscribes to a topic and unsubscribes, in turn: median time to SUBACK
    Suback,
    /// The same with a filter that ends in +
    SubackWildcard,
    /// 10,000 connections with a subscription each: resident memory per connection
    Idle,
}

impl Scenario {
    /// The traffic of this scenario, if it has any.
    pub(super) fn load(self) -> Option<Load> {
        let (shape, qos, window, persistent) = match self {
            Self::Firehose => (Shape::Pairs(16), 0, 256, false),
            Self::FanOut => (Shape::FanOut(200), 0, 64, false),
            Self::Fleet | Self::Fleet1k => (Shape::FanIn(1000), 1, 1, true),
            Self::Durable1 | Self::Durable1With1k | Self::Durable1With4k => {
                (Shape::Pairs(16), 1, 64, true)
            }
            Self::Durable2 => (Shape::Pairs(16), 2, 64, true),
            Self::DurableFanOut => (Shape::FanOut(200), 1, 64, true),
            Self::DurableFanOut16k => (Shape::FanOut(100), 1, 8, true),
            Self::Crowd => (Shape::Pairs(500), 1, 2, true),
            Self::Group => (Shape::Group { publishers: 16, members: 4 }, 1, 64, true),
            Self::Backlog => (Shape::Backlog(100), 1, 16, true),
            Self::Replay => (Shape::Replay(16), 1, 64, true),
            Self::Ping => (Shape::Pairs(1), 0, 1, false),
            Self::DurablePing => (Shape::Pairs(1), 1, 1, true),
            Self::Suback | Self::SubackWildcard | Self::Idle => return None,
        };
        let payload_bytes = match self {
            Self::Fleet1k | Self::Durable1With1k => 1024,
            Self::Durable1With4k | Self::Backlog => 4 * 1024,
            Self::DurableFanOut16k => 16 * 1024,
            _ => 64,
        };
        Some(Load { shape, qos, window, persistent, payload_bytes })
    }

    /// Whether its figure is a median time, and not a rate or a size.
    pub(super) fn is_a_latency(self) -> bool {
        matches!(self, Self::Ping | Self::DurablePing | Self::Suback | Self::SubackWildcard)
    }

    /// Whether a lower figure is better.
    pub(super) fn is_a_cost(self) -> bool {
        self.is_a_latency() || self == Self::Idle
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = clap::ValueEnum::to_possible_value(self).expect("no scenario is hidden");
        f.pad(value.get_name())
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub shape: Shape,
    pub qos: u8,
    /// How many messages a publisher may have unacknowledged or not yet seen by every subscriber.
    pub window: u16,
    /// Whether subscribers have persistent sessions. Publishers never do.
    pub persistent: bool,
    pub payload_bytes: usize,
}

/// Who hears whom.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Pairs(usize),
    FanOut(usize),
    FanIn(usize),
    /// The members count as one subscriber, which gets its messages in any order.
    Group {
        publishers: usize,
        members: usize,
    },
    /// Its one subscriber begins when the publishers have finished.
    Replay(usize),
    /// Pairs whose subscribers are offline until the publishers have finished.
    Backlog(usize),
}

impl Shape {
    pub fn publishers(self) -> usize {
        match self {
            Self::Pairs(count)
            | Self::FanIn(count)
            | Self::Replay(count)
            | Self::Backlog(count) => count,
            Self::Group { publishers, .. } => publishers,
            Self::FanOut(_) => 1,
        }
    }

    pub fn subscribers(self) -> usize {
        match self {
            Self::Pairs(count) | Self::FanOut(count) | Self::Backlog(count) => count,
            Self::FanIn(_) | Self::Group { .. } | Self::Replay(_) => 1,
        }
    }

    /// How many connections the subscribers have.
    pub fn receivers(self) -> usize {
        if let Self::Group { members, .. } = self { members } else { self.subscribers() }
    }

    /// The publishers that a subscriber hears.
    pub fn sources(self, subscriber: usize) -> Range<usize> {
        match self {
            Self::Pairs(_) | Self::Backlog(_) => subscriber..subscriber + 1,
            _ => 0..self.publishers(),
        }
    }

    /// The subscribers that hear a publisher.
    pub fn audience(self, publisher: usize) -> Range<usize> {
        match self {
            Self::Pairs(_) | Self::Backlog(_) => publisher..publisher + 1,
            _ => 0..self.subscribers(),
        }
    }
}
