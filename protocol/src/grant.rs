//! How a message reaches one subscriber, given all of that subscriber's matching subscriptions.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use crate::topic::SHARE_PREFIX;
use crate::{QoS, REPLAY_PREFIX, SubscriptionIds, SubscriptionOptions};

/// The QoS, RETAIN flag and subscription ids that one copy of a message is sent with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub qos: QoS,
    pub retain: bool,
    pub subscription_ids: SubscriptionIds,
    /// It comes through a shared subscription or a replay. So it may be old, and says nothing about
    /// what the client's ordinary subscriptions have been sent.
    pub is_from_backlog: bool,
}

impl Grant {
    /// Gives each subscriber in `matches` one grant: the highest QoS and every subscription id
    /// (MQTT-3.3.4-2, MQTT-3.3.4-4). `qos` and `retain` are as published. Each grant comes with a flag,
    /// which is set if one of the subscriptions [queues](Terms::queues) the message.
    #[inline]
    pub fn merge<K: Ord + Copy>(
        matches: &mut [(K, Terms)],
        qos: QoS,
        retain: bool,
    ) -> impl Iterator<Item = (K, Self, bool)> {
        matches.sort_unstable_by_key(|(subscriber, _)| *subscriber);
        matches.chunk_by(|a, b| a.0 == b.0).map(move |same| {
            let mut grant = same[0].1.grant(qos, retain);
            let mut is_queued = same[0].1.queues(&grant);
            for (_, terms) in &same[1..] {
                let other = terms.grant(qos, retain);
                is_queued |= terms.queues(&other);
                grant.qos = grant.qos.max(other.qos);
                grant.retain |= other.retain;
                grant.subscription_ids.extend(other.subscription_ids);
            }
            (same[0].0, grant, is_queued)
        })
    }
}

/// What a subscriber asked for with one filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub options: SubscriptionOptions,
    pub id: Option<NonZeroU32>,
    pub lift: Lift,
}

/// Which of the messages that would go at QoS 0 are lifted into a persistent session's queue. No
/// packet can ask for this. Each variant includes the messages of those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lift {
    #[default]
    Never,
    /// Retained messages are queued, and go at QoS 1.
    Retained,
    /// All are queued, and go at QoS 1.
    All,
    /// All are queued, and stay at QoS 0.
    AllAtQos0,
}

impl Lift {
    /// For a client's subscription, on a broker that queues QoS 0. Statistics are never stored, and
    /// groups and streams have their own rules.
    pub fn queueing_qos0(filter: &str) -> Self {
        let is_exempt =
            ["$SYS", SHARE_PREFIX, REPLAY_PREFIX].iter().any(|it| filter.starts_with(it));
        if is_exempt { Self::Never } else { Self::AllAtQos0 }
    }

    /// The lowest lift with which a subscription queues such a message.
    #[inline]
    pub fn needed_by(qos: QoS, retain: bool) -> Self {
        match qos {
            QoS::AtMostOnce if retain => Self::Retained,
            QoS::AtMostOnce => Self::All,
            _ => Self::Never,
        }
    }
}

impl Terms {
    /// The grant for a message published with `qos` and `retain` (MQTT-3.8.4-8, MQTT-3.3.1-12).
    #[inline]
    pub fn grant(self, qos: QoS, retain: bool) -> Grant {
        let mut subscription_ids = SubscriptionIds::new();
        if let Some(id) = self.id {
            subscription_ids.push(id.get());
        }
        let qos = qos.min(self.options.qos);
        let is_raised = self.lift != Lift::AllAtQos0 && self.lift >= Lift::needed_by(qos, retain);
        Grant {
            qos: if is_raised { qos.max(QoS::AtLeastOnce) } else { qos },
            retain: retain && self.options.retain_as_published,
            subscription_ids,
            is_from_backlog: false,
        }
    }

    /// The same for a shared subscription or a replay.
    #[inline]
    pub fn grant_from_backlog(self, qos: QoS, retain: bool) -> Grant {
        Grant { is_from_backlog: true, ..self.grant(qos, retain) }
    }

    /// Whether a persistent session gets a message with this grant through its queue.
    #[inline]
    pub fn queues(self, grant: &Grant) -> bool {
        grant.qos > QoS::AtMostOnce || self.lift == Lift::AllAtQos0
    }

    /// Whether that is so for any message.
    pub fn can_queue(self) -> bool {
        self.options.qos > QoS::AtMostOnce || self.lift > Lift::Never
    }

    /// The grant for a retained message that is sent because the subscription was made.
    pub fn grant_retained(self, qos: QoS) -> Grant {
        Grant { retain: true, ..self.grant(qos, true) }
    }
}
