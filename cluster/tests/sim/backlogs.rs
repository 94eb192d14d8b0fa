//! The group, the stream and the delays of a random run.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keelmq_storage::message::Message;
use keelmq_storage::policy::{
    Declaration, Dispatch, Policies, QueuePolicy, Retention, StreamPolicy,
};
use keelmq_storage::request::Request;
use tokio::sync::oneshot;

use crate::arrival::{DEAD, SHARED};
use crate::label::Label;
use crate::node::Thread;
use crate::pick;
use crate::world::World;

pub const GROUP: &str = "$share/g/#";

/// Each has a subscription id of its own.
pub const REPLAYS: [&str; 2] = ["$replay/earliest/t/#", "$replay/earliest/t/a"];
pub const REPLAY: &str = "$replay/earliest/";
pub const STREAM: &str = "s";

/// What a member does with a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    Accept,
    Refuse,
    /// It hangs up without an acknowledgement.
    Die,
}

pub fn random_policies(rng: &mut Rng) -> Policies {
    let queue = QueuePolicy {
        group: "g".into(),
        dispatch: pick(rng, [Dispatch::Spread, Dispatch::Sticky, Dispatch::Single]),
        max_deliveries: pick(rng, [None, Some(1), Some(2), Some(3)]),
        ack_timeout: pick(rng, [None, None, Some(Duration::from_secs(1))]),
        dead_letter: Some(DEAD.into()),
        keep_dead_letters: Retention { max_age: None, max_bytes: Some(500) },
    };
    let retention = match rng.u32(..4) {
        0 => Retention { max_age: None, max_bytes: Some(400) },
        _ => Retention::default(),
    };
    Policies {
        queues: Vec::from_iter((rng.u32(..6) > 0).then_some(queue)),
        streams: vec![StreamPolicy { name: STREAM.into(), pattern: "t/#".into(), retention }],
    }
}

pub fn subscription_id(filter: &str) -> Option<u32> {
    let replay = REPLAYS.iter().position(|it| *it == filter).map(|at| SHARED + 1 + at as u32);
    replay.or(filter.starts_with("$share/").then_some(SHARED))
}

/// The value of a user property that the broker has added.
pub fn added<'a>(message: &'a Message, wanted: &str) -> Option<&'a str> {
    fn text<'a>(rest: &mut &'a [u8]) -> &'a str {
        let len = u16::from_be_bytes(rest.split_off(..2).unwrap().try_into().unwrap());
        str::from_utf8(rest.split_off(..len.into()).unwrap()).unwrap()
    }
    let mut rest = &message.parts().properties[size_of::<Label>()..];
    while let Some(kind) = rest.split_off_first() {
        assert_eq!(*kind, 0x26, "it is not a user property");
        let (name, value) = (text(&mut rest), text(&mut rest));
        if name == wanted {
            return Some(value);
        }
    }
    None
}

impl World {
    /// Gives the nodes these policies, now and at each start, and waits until the stream records.
    pub fn configure(&mut self, policies: Policies) {
        self.history.policies = Arc::new(policies);
        for node in 0..self.nodes.len() {
            let declaration = self.declaration_of(node);
            if let Some(broker) = self.nodes[node].broker() {
                broker.requests.push(Request::Declare(declaration, oneshot::channel().0));
                self.nodes[node].wake(Thread::Commit, 0);
            }
        }
        self.wait("the stream has no route", |world| {
            world.nodes.iter_mut().flat_map(|it| it.broker()).all(|it| it.routes.has_stream())
        });
    }

    /// One node's config lacks the policies, which must make no difference while it leads. With
    /// three replicas, drains never leave it as the only member.
    pub fn declaration_of(&self, node: usize) -> Arc<Declaration> {
        let policies = Policies::clone(&self.history.policies);
        let policies =
            if node == 1 && self.layout.replicas == 3 { Policies::default() } else { policies };
        Arc::new(Declaration { policies, ..Declaration::default() })
    }
}
