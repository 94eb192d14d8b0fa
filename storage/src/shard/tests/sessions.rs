use super::rig::*;
use crate::disk::Family;
use crate::drops::DropCause;
use crate::log::Command;
use crate::policy::{Declaration, Quota};
use crate::session::{Change, Connect};

#[test]
fn sessions_that_expire_together_end_in_slices_but_none_can_be_resumed() {
    let mut rig = Rig::new(Declaration::default(), true);
    rig.apply((0..1000).map(|it| command_of(Connect { expiry_secs: 1, ..hello(it) })));
    rig.apply(Vec::from_iter((0..1000).map(|it| rig.disconnect(it))));
    let old = rig.seen.handles[&999].session;
    rig.now = rig.now.after_secs(1);
    rig.apply([command_of(hello(999))]);
    assert_ne!(rig.seen.handles[&999].session, old);

    let (mut before, mut entries) = (1000, 0);
    rig.settle_checking(|rig| {
        let left = rig.shard.sessions.counts.away;
        assert!(std::mem::replace(&mut before, left) - left <= 100);
        entries += 1;
    });
    assert!(rig.shard.sessions.counts.expired == 1000 && entries <= 20, "{entries} entries");
}

#[test]
fn the_sessions_of_a_lost_node_are_released_in_slices_and_get_no_delivery_meanwhile() {
    let mut rig = Rig::new(Declaration::default(), true);
    rig.join(0..1000, 10, "t");
    rig.apply([Command::Restart]);
    assert!(rig.shard.sessions.counts.away <= 100);

    // The new connection has the same id as the one that is gone.
    let old = rig.seen.handles[&999];
    rig.apply([command_of(hello(999)), rig.publish("t", b"")]);
    assert_ne!(rig.seen.handles[&999], old);
    rig.settle();
    assert!(rig.seen.deliveries.iter().map(|(to, _)| *to).eq([999]));
    assert_eq!((rig.shard.sessions.counts.away, rig.shard.sessions.counts.queued), (999, 1000));
}

#[test]
fn the_subscriptions_of_an_ended_session_go_in_slices_and_match_nothing() {
    let mut rig = Rig::new(Declaration::default(), true);
    rig.apply([command_of(hello(0))]);
    let filters = (0..2000).map(|it| subscription(&it.to_string()));
    rig.apply([rig.change(0, Change::Subscribe(filters.collect()))]);
    rig.seen.route_changes = 0;
    rig.apply([rig.disconnect(0), command_of(Connect { clean_start: true, ..hello(0) })]);
    rig.apply([rig.publish("0", b"")]);
    assert_eq!((rig.shard.subscriptions.len, rig.shard.sessions.counts.queued), (0, 0));

    let mut routes = 0;
    rig.shard.subscriptions.routes(rig.shard.id(), &rig.shard.sessions, &mut |_| routes += 1);
    assert_eq!(routes + rig.seen.route_changes, 2000);
    let mut before = 0;
    rig.settle_checking(|rig| {
        let changes = rig.seen.route_changes;
        assert!(changes - std::mem::replace(&mut before, changes) <= 256);
    });
    assert_eq!((rig.seen.route_changes, rig.stored_keys(Family::Sessions)), (2000, 1));
}

#[test]
fn a_client_cannot_leave_subscriptions_behind_faster_than_they_go() {
    let mut rig = Rig::new(Declaration::default(), false);
    for round in 0..5 {
        rig.apply([command_of(Connect { clean_start: true, ..hello(0) })]);
        let filters = (0..1000).map(|it| subscription(&format!("{round}/{it}")));
        rig.apply([rig.change(0, Change::Subscribe(filters.collect())), rig.disconnect(0)]);
        assert_eq!(rig.stored_keys(Family::Sessions), 1001);
    }
}

#[test]
fn a_large_message_evicts_small_ones_in_slices_and_no_more_than_it_must() {
    let quota = Quota { max_bytes: 5000 * 5, ..Quota::default() };
    let mut rig = Rig::new(Declaration { quota, ..Declaration::default() }, true);
    rig.join(0..1, 0, "t");
    rig.apply(Vec::from_iter((0..5000).map(|_| rig.publish("t", b"1234"))));
    rig.apply([rig.publish("t", &[0; 4000 * 5 - 1])]);
    assert!(rig.shard.sessions.counts.queued > 4500);
    rig.settle();
    assert_eq!(rig.shard.sessions.counts.queued, 1001);
    assert_eq!(rig.shard.context.drops.of(DropCause::Overflow), 4000);
}
