//! Random runs, judged by the checkers, and proof that those can fail.

use std::collections::BTreeSet;

use keelmq_protocol::PacketId;
use keelmq_storage::disk::{Durability, Family};
use keelmq_storage::message::{Message, Parts};

use crate::checkers::{CHECKERS, violations};
use crate::history::{Arrival, History, Received};
use crate::label::Label;
use crate::seeds;
use crate::world::World;

fn simulate(seed: u64, durability: Durability) -> History {
    let mut world = World::new(seed, durability);
    world.run(4000);
    world.finish()
}

#[test]
fn the_guarantees_hold_through_power_cuts_failed_writes_and_clock_jumps() {
    for seed in seeds(25) {
        assert_eq!(violations(&simulate(seed, Durability::Fsync)), []);
    }
}

#[test]
fn without_syncs_the_checkers_catch_what_power_cuts_break() {
    let mut uncaught = BTreeSet::from(["loss", "resends", "lifetime", "state", "retained"]);
    for seed in 0..100 {
        for (name, _) in violations(&simulate(seed, Durability::Os)) {
            uncaught.remove(name);
        }
        if uncaught.is_empty() {
            return;
        }
    }
    panic!("{uncaught:?} noticed nothing");
}

type Forgery = fn(&mut History);

/// For each checker, a small change to a sound history that it has to notice.
const FORGERIES: [(&str, Forgery); CHECKERS.len()] = [
    ("loss", |history| {
        let lost = plain_arrivals(history).swap_remove(0);
        history.arrivals.retain(|it| (it.session, it.packet_id) != (lost.session, lost.packet_id));
    }),
    ("integrity", |history| {
        let message = &mut history.arrivals[0].publish.as_mut().unwrap().message;
        *message = Message::new(Parts { payload: b"other", ..message.parts() });
    }),
    ("duplicates", |history| {
        let copy = plain_arrivals(history).swap_remove(0);
        history.arrivals.push(Arrival { packet_id: PacketId::new(u16::MAX).unwrap(), ..copy });
    }),
    ("order", |history| history.arrivals.reverse()),
    ("resends", |history| received(history).for_each(|it| it.dup = false)),
    ("lifetime", |history| {
        let mut returns = history.connections.iter_mut().filter(|it| it.client == 0).skip(1);
        returns.find_map(|it| it.accepted.as_mut()).unwrap().session = None;
    }),
    ("state", |history| history.subscriptions[0].value = None),
    ("wills", |history| history.connections.iter_mut().for_each(|it| it.discards_will = true)),
    ("retained", |history| history.audits.last_mut().unwrap().retained.clear()),
    ("leases", |history| {
        received(history).for_each(|it| it.grant.retain = true);
        for arrival in &mut history.arrivals {
            arrival.packet_id = PacketId::new(u16::MAX - arrival.packet_id.get()).unwrap();
        }
    }),
    ("totals", |history| history.audits[0].totals.queued_bytes += 1),
    ("leftovers", |history| history.left_when_ended.push(Family::Timers)),
];

#[test]
fn each_checker_notices_a_forged_history() {
    let sound = simulate(3, Durability::Fsync);
    for ((name, check), (forged_for, forge)) in CHECKERS.into_iter().zip(FORGERIES) {
        let mut forged = sound.clone();
        forge(&mut forged);
        assert_eq!((name, check(&sound)), (forged_for, Ok(())));
        assert!(check(&forged).is_err(), "{name} noticed nothing");
    }
}

fn received(history: &mut History) -> impl Iterator<Item = &mut Received> {
    history.arrivals.iter_mut().flat_map(|arrival| &mut arrival.publish)
}

/// The acknowledged messages without an expiry that reached the first client.
fn plain_arrivals(history: &History) -> Vec<Arrival> {
    let is_plain = |received: &Received| {
        let publish = history.publishes.get(Label::of(&received.message).copy);
        let is_acked = publish.is_some_and(|publish| publish.acked.is_some());
        is_acked && received.message.parts().expires_at.is_none()
    };
    let first = history.connections[0].session();
    let arrivals = history.arrivals.iter().filter(|arrival| Some(arrival.session) == first);
    arrivals.filter(|arrival| arrival.publish.as_ref().is_some_and(is_plain)).cloned().collect()
}
