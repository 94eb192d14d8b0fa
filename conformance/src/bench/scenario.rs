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
    /// 16 pairs with persistent subscribers, QoS 1, window 64
    #[serde(rename = "durable-1")]
    #[value(name = "durable-1")]
    Durable1,
    /// 16 pairs with persistent subscribers, QoS 2, window 64
    #[serde(rename = "durable-2")]
    #[value(name = "durable-2")]
    Durable2,
    /// One pair, QoS 0, window 1: median latency
    Ping,
    /// 10,000 connections with a subscription each: resident memory per connection
    Idle,
}

impl Scenario {
    /// The traffic of this scenario, if it has any.
    pub(super) fn load(self) -> Option<Load> {
        let (shape, qos, window, persistent) = match self {
            Self::Firehose => (Shape::Pairs(16), 0, 256, false),
            Self::FanOut => (Shape::FanOut(200), 0, 64, false),
            Self::Fleet => (Shape::FanIn(1000), 1, 1, true),
            Self::Durable1 => (Shape::Pairs(16), 1, 64, true),
            Self::Durable2 => (Shape::Pairs(16), 2, 64, true),
            Self::Ping => (Shape::Pairs(1), 0, 1, false),
            Self::Idle => return None,
        };
        Some(Load { shape, qos, window, persistent })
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
}

/// Who hears whom.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shape {
    Pairs(usize),
    FanOut(usize),
    FanIn(usize),
}

impl Shape {
    pub fn publishers(self) -> usize {
        match self {
            Self::Pairs(count) | Self::FanIn(count) => count,
            Self::FanOut(_) => 1,
        }
    }

    pub fn subscribers(self) -> usize {
        match self {
            Self::Pairs(count) | Self::FanOut(count) => count,
            Self::FanIn(_) => 1,
        }
    }

    /// The publishers that a subscriber hears.
    pub fn sources(self, subscriber: usize) -> Range<usize> {
        match self {
            Self::Pairs(_) => subscriber..subscriber + 1,
            Self::FanOut(_) | Self::FanIn(_) => 0..self.publishers(),
        }
    }

    /// The subscribers that hear a publisher.
    pub fn audience(self, publisher: usize) -> Range<usize> {
        match self {
            Self::Pairs(_) => publisher..publisher + 1,
            Self::FanOut(_) | Self::FanIn(_) => 0..self.subscribers(),
        }
    }
}
