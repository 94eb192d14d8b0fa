use std::collections::BTreeMap;

use super::rig::*;
use crate::disk::Family;
use crate::drops::DropCause;
use crate::policy::{Declaration, Dispatch, QueuePolicy, Quota};
use crate::session::{Change, Connect};
use crate::shard::OutboxItem;

const JOBS: &str = "$share/g/#";
const STRATEGIES: [Dispatch; 3] = [Dispatch::Spread, Dispatch::Sticky, Dispatch::Single];

fn queue(dispatch: Dispatch) -> Declaration {
    let mut declaration = Declaration::default();
    declaration.policies.queues.push(QueuePolicy {
        group: "g".into(),
        dispatch,
        ..Default::default()
    });
    declaration.filters.insert(("g".into(), "#".into()));
    declaration
}

fn publish(rig: &mut Rig, numbers: std::ops::Range<u32>) {
    let job = |number: u32| rig.publish(&(number % 500).to_string(), &number.to_le_bytes());
    rig.apply(Vec::from_iter(numbers.map(job)));
}

fn depth(rig: &Rig) -> u64 {
    rig.shard.backlogs.iter().map(|it| it.queue.all.len).sum()
}

#[test]
fn a_job_a_join_and_a_leave_cost_the_same_with_ten_times_the_members() {
    for dispatch in STRATEGIES {
        let [few, many] = [1500, 15_000].map(|members| {
            let mut rig = Rig::new(queue(dispatch), false);
            rig.join(0..members, 10, JOBS);
            if dispatch == Dispatch::Spread {
                // Each member holds a job throughout.
                publish(&mut rig, 0..members as u32);
                rig.settle();
                assert_eq!(std::mem::take(&mut rig.seen.deliveries).len() as u64, members);
            }
            let jobs = rig.cost_of(|rig| {
                for number in 0..200 {
                    publish(rig, number..number + 1);
                    rig.settle();
                    assert_eq!(rig.acknowledge().len(), 1);
                }
            });
            let changes = rig.cost_of(|rig| {
                for client in 20_000..20_100 {
                    rig.join(client..client + 1, 10, JOBS);
                    rig.apply([rig.change(client, Change::Unsubscribe(vec![JOBS.into()]))]);
                    rig.settle();
                }
            });
            (jobs, changes)
        });
        assert_same_cost(few.0, many.0);
        assert_same_cost(few.1, many.1);
    }
}

#[test]
fn a_large_backlog_is_handed_out_a_slice_at_a_time() {
    let mut rig = Rig::new(queue(Dispatch::Spread), false);
    rig.join(0..1000, 30, JOBS);
    publish(&mut rig, 0..30_000);
    let mut before = 0;
    let mut check = |rig: &mut Rig| {
        let assigned = rig.shard.backlogs.iter().map(|it| it.queue.handed_out.len).sum::<u64>();
        assert!(assigned - std::mem::replace(&mut before, assigned) <= 4096);
    };
    check(&mut rig);
    rig.settle_checking(check);
    assert_eq!(rig.acknowledge().len(), 30_000);
    assert_eq!(depth(&rig), 0);
}

#[test]
fn many_jobs_go_back_in_slices_and_their_member_reconnects_only_after_that() {
    let mut rig = Rig::new(queue(Dispatch::Single), true);
    rig.join(0..1, 3000, JOBS);
    publish(&mut rig, 0..3000);
    rig.settle();
    assert_eq!(std::mem::take(&mut rig.seen.deliveries).len(), 3000);

    let again = || command_of(Connect { window: 3000, ..hello(0) });
    rig.apply([rig.disconnect(0), again()]);
    assert_eq!(rig.seen.deferred.len(), 1);
    let mut before = 3000;
    rig.settle_checking(|rig| {
        let held = rig.shard.sessions.counts.queued;
        assert!(std::mem::replace(&mut before, held) - held <= 256);
    });
    assert_eq!((rig.seen.caught_up.len(), rig.seen.deliveries.len()), (1, 0));
    rig.apply([again()]);
    rig.settle();
    assert!(rig.acknowledge().iter().map(|(_, it)| number_in(it)).eq(0..3000));
}

#[test]
fn a_large_job_evicts_small_ones_in_slices_and_no_more_than_it_must() {
    let quota = Quota { max_bytes: 5000 * 5, ..Quota::default() };
    let mut rig = Rig::new(Declaration { quota, ..queue(Dispatch::Spread) }, true);
    rig.apply(Vec::from_iter((0..5000).map(|_| rig.publish("t", b"1234"))));
    rig.apply([rig.publish("t", &[0; 4000 * 5 - 1])]);
    assert!(depth(&rig) > 4000);
    rig.settle();
    assert_eq!((depth(&rig), rig.shard.context.drops.of(DropCause::Overflow)), (1001, 4000));
}

#[test]
fn one_command_takes_few_of_the_memberships_of_a_session() {
    let mut rig = Rig::new(Declaration::default(), false);
    rig.apply([command_of(hello(0))]);
    let filters = (0..2000).map(|it| subscription(&format!("$share/g/{it}")));
    rig.apply([rig.change(0, Change::Subscribe(filters.collect()))]);
    let is_short =
        |item: &OutboxItem| matches!(item, OutboxItem::ShardMessages(_, it) if it.len() <= 256);
    assert!(rig.shard.outbox().after(0).all(|(_, item)| is_short(item)));
    rig.settle();
    assert_eq!(rig.shard.backlogs.iter().count(), 2000);
    rig.apply([
        rig.disconnect(0),
        command_of(Connect { clean_start: true, expiry_secs: 0, ..hello(0) }),
    ]);
    rig.settle();
    assert_eq!((rig.stored_keys(Family::Sessions), rig.stored_keys(Family::Inflight)), (0, 0));
}

#[test]
fn members_that_come_and_go_get_every_job_and_a_restart_changes_no_choice() {
    for (seed, dispatch) in (1..).zip(STRATEGIES) {
        println!("seed {seed}");
        let (mut random, mut rig) =
            (fastrand::Rng::with_seed(seed), Rig::new(queue(dispatch), true));
        rig.join(0..50, 3, JOBS);
        let (mut done, mut last_of_topic) = (Vec::new(), BTreeMap::new());
        let mut acknowledge = |rig: &mut Rig| {
            for (_, delivery) in rig.acknowledge() {
                let number = number_in(&delivery);
                let last = last_of_topic.insert(number % 500, number);
                assert!(dispatch == Dispatch::Spread || last < Some(number));
                done.push(number);
            }
        };
        for round in 0..40 {
            publish(&mut rig, round * 15..(round + 1) * 15);
            rig.settle();
            let client = random.u64(..50);
            rig.seen.deliveries.retain(|(to, _)| *to != client);
            rig.apply([rig.disconnect(client), command_of(Connect { window: 3, ..hello(client) })]);
            rig.settle();
            acknowledge(&mut rig);
        }
        while !rig.seen.deliveries.is_empty() {
            acknowledge(&mut rig);
        }
        done.sort_unstable();
        assert!(done.into_iter().eq(0..600), "{dispatch:?}");
        assert_eq!(rig.stored_keys(Family::Inflight), 50 + 1 + 50, "no page of jobs is left");
    }
}
