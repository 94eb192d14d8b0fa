use std::ops::Range;

use keelmq_protocol::{Position, matches};

use super::rig::*;
use crate::admin::Intervention;
use crate::disk::Family;
use crate::drops::DropCause;
use crate::log::Command;
use crate::message::{Message, Parts};
use crate::policy::{Declaration, Retention, StreamPolicy};
use crate::session::{Change, Replay};
use crate::time::Timestamp;

fn stream(max_bytes: Option<u64>) -> Declaration {
    let (mut declaration, retention) =
        (Declaration::default(), Retention { max_age: None, max_bytes });
    declaration.policies.streams.push(StreamPolicy {
        name: "s".into(),
        pattern: "#".into(),
        retention,
    });
    declaration
}

fn read(rig: &mut Rig, clients: Range<u64>, pattern_of: impl Fn(u64) -> String) {
    rig.apply(clients.clone().map(|it| command_of(hello(it))));
    let replay = |client| {
        let (streams, pattern) = (vec!["s".into()], pattern_of(client).into());
        let replay = Replay { streams, pattern, from: Timestamp(0) };
        rig.change(client, Change::Replay(subscription("$replay/earliest/#").into(), replay.into()))
    };
    rig.apply(Vec::from_iter(clients.map(replay)));
    rig.settle();
}

#[test]
fn a_message_costs_the_same_with_ten_times_the_readers_that_do_not_get_it() {
    let [few, many] = [1500, 15_000].map(|readers| {
        let mut rig = Rig::new(stream(Some(100)), false);
        // Half of them follow a topic of their own. The others are away, and miss everything.
        read(&mut rig, 0..readers / 2, |client| format!("{client:05}"));
        read(&mut rig, readers / 2..readers, |_| "#".into());
        rig.apply(Vec::from_iter((readers / 2..readers).map(|it| rig.disconnect(it))));
        rig.settle();
        let publish = |rig: &mut Rig, clients: Range<u64>| {
            for client in clients {
                rig.apply([rig.publish(&format!("{client:05}"), b"1234")]);
                rig.settle();
                assert!(rig.acknowledge().iter().map(|(to, _)| *to).eq([client]));
            }
        };
        publish(&mut rig, 0..50);
        rig.cost_of(|rig| publish(rig, 50..250))
    });
    assert_same_cost(few, many);
}

#[test]
fn many_readers_are_served_a_slice_at_a_time() {
    let mut rig = Rig::new(stream(None), false);
    read(&mut rig, 0..5000, |_| "#".into());
    rig.apply([rig.publish("t", b"1234")]);
    assert!(rig.shard.outbox().after(0).count() <= 2, "an item holds 256 batches");
    rig.settle();
    assert_eq!(rig.acknowledge().len(), 5000);
}

#[test]
fn a_purge_reads_few_large_messages_at_a_time_for_a_reader_that_misses_them() {
    let mut rig = Rig::new(stream(None), false);
    read(&mut rig, 0..1, |_| "#".into());
    rig.apply([rig.disconnect(0)]);
    rig.settle();
    rig.apply(Vec::from_iter((0..10).map(|_| rig.publish("t", &vec![0; 1 << 20]))));
    let id = rig.shard.backlogs.iter().next().unwrap().queue.owner;
    for left in [6, 2, 0] {
        rig.apply([Command::Intervene(id, Intervention::Purge(Position(10)))]);
        assert_eq!(rig.shard.queue(id).unwrap().all.len, left);
    }
}

#[test]
fn a_reader_that_turns_to_no_local_no_longer_misses_its_own_messages() {
    let mut rig = Rig::new(stream(Some(0)), true);
    read(&mut rig, 0..1, |_| "#".into());
    let own = |rig: &Rig| {
        let mut command = rig.publish("t", b"");
        let message = &mut command.publish_mut().unwrap().message;
        *message = Message::new(Parts { publisher: b"00000", ..message.parts() });
        command
    };
    // It gets 42 of them, which fills its window.
    rig.apply(Vec::from_iter((0..50).map(|_| own(&rig))));
    rig.settle();
    let mut again = subscription("$replay/earliest/#");
    again.terms.options.no_local = true;
    let replay = Replay { streams: vec!["s".into()], pattern: "#".into(), from: Timestamp(0) };
    rig.apply([rig.change(0, Change::Replay(again.into(), replay.into()))]);
    rig.settle();
    rig.apply([own(&rig)]);
    assert_eq!(rig.acknowledge().len(), 42);
    rig.apply([rig.publish("t", b"")]);
    rig.settle();
    assert_eq!(rig.shard.context.drops.of(DropCause::Retention), 8);
}

#[test]
fn each_message_reaches_a_reader_in_order_or_is_counted_as_missed() {
    const PATTERNS: [&str; 4] = ["#", "a/+", "a/1", "b/1"];
    const TOPICS: [&str; 4] = ["a/1", "a/2", "b/1", "b/2"];
    let pattern_of = |client: u64| PATTERNS[client as usize % 4];
    for seed in 0..4 {
        println!("seed {seed}");
        let (mut random, mut rig) =
            (fastrand::Rng::with_seed(seed), Rig::new(stream(Some(140)), true));
        read(&mut rig, 0..8, |client| pattern_of(client).into());
        let (mut topics, mut is_away) = (Vec::new(), [false; 8]);
        let mut got: [Vec<u32>; 8] = Default::default();
        for round in 0..=60 {
            let is_last = round == 60;
            let toggles =
                (0..8).filter(|it| if is_last { is_away[*it] } else { random.u8(..8) == 0 });
            for client in Vec::from_iter(toggles) {
                is_away[client] ^= true;
                let (id, is_away) = (client as u64, is_away[client]);
                rig.apply([if is_away { rig.disconnect(id) } else { command_of(hello(id)) }]);
            }
            rig.settle();
            // A reader hears of a gap with its next message, so the last round has one for each.
            let new = match is_last {
                true => TOPICS.into(),
                false => Vec::from_iter((0..random.u8(..9)).map(|_| TOPICS[random.usize(..4)])),
            };
            let numbered = new.iter().zip(topics.len() as u32..);
            let publishes =
                numbered.map(|(topic, number)| rig.publish(topic, &number.to_le_bytes()));
            rig.apply(Vec::<Command>::from_iter(publishes));
            topics.extend(new);
            rig.settle();
            while !rig.seen.deliveries.is_empty() {
                rig.acknowledge().iter().for_each(|(to, it)| got[*to as usize].push(number_in(it)));
            }
        }
        for (client, got) in (0..).zip(got) {
            let is_wanted = |topic: &str| matches(pattern_of(client), topic);
            let (_, session) = rig.shard.sessions.find(&hello(client).client_id).unwrap();
            let missed = session.inflight.drops.of(DropCause::Retention) as usize;
            assert!(
                got.is_sorted_by(|a, b| a < b)
                    && got.iter().all(|it| is_wanted(topics[*it as usize]))
            );
            assert_eq!(got.len() + missed, topics.iter().filter(|it| is_wanted(it)).count());
        }
        assert!(rig.shard.context.drops.of(DropCause::Retention) > 0);

        let leave = |it| rig.change(it, Change::Unsubscribe(vec!["$replay/earliest/#".into()]));
        rig.apply(Vec::from_iter((0..8).map(leave)));
        rig.settle();
        assert_eq!(rig.stored_keys(Family::Inflight), 8 + 1, "no part is left");
    }
}
