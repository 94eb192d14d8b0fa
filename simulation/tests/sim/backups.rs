//! Backups of a cluster whose links are slow enough for messages to overtake the cut.

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use keelmq_protocol::{QoS, Reason};
use keelmq_simulation::audit;
use keelmq_simulation::client::client_id;
use keelmq_simulation::device::hello;
use keelmq_simulation::history::Credentials;
use keelmq_simulation::layout::Layout;
use keelmq_simulation::network::Trouble;
use keelmq_simulation::operator::{put_role, put_user};
use keelmq_simulation::time::{MILLISECOND, SECOND};
use keelmq_simulation::world::World;
use keelmq_storage::backup::{self, Backup, Reader};
use keelmq_storage::directory::{Answer, BanKind, Change, Question};
use keelmq_storage::request::Request;
use keelmq_storage::time::Timestamp;

/// A forward that is in one of its targets and in no outbox, or that an outbox has let go of too
/// soon, leaves the subscribers with different numbers of messages.
#[test]
fn a_qos_2_message_is_in_a_backup_for_all_its_subscribers_or_for_none() {
    for seed in 0..12 {
        let mut world = World::formed(seed, Layout::of(3, [1, 3][seed as usize % 2]));
        let subscribers = absent_subscribers(&mut world);
        let publishers = [0, 1, 2].map(|node| world.client_under(node, node));
        let publish = |world: &mut World| {
            let publisher = publishers[world.rng.usize(..3)];
            world.post(publisher, QoS::ExactlyOnce, false);
        };
        for _ in 0..100 {
            publish(&mut world);
            world.run_for(3 * MILLISECOND);
        }
        // The cut reaches this node's shards late, and the messages of the third node do not.
        let late = Trouble::Slow(150 * MILLISECOND);
        world.network.trouble(0, 1 + seed as usize / 2 % 2, late, world.now() + SECOND);

        let acknowledged = world.history.acknowledged().len() as u64;
        let archive = back_up(&mut world, |world, _| publish(world)).unwrap();
        assert!(world.history.acknowledged().len() as u64 > acknowledged, "nothing races with it");
        let queued = queued_after_restore(&world, &archive, &subscribers);
        assert!(acknowledged > 0 && queued[0] >= acknowledged, "seed {seed}: {queued:?}");
        assert_eq!(queued, [queued[0]; 3], "seed {seed}");
    }
}

#[test]
fn a_backup_fails_if_a_leader_dies_and_the_next_one_is_whole() {
    let mut world = World::formed(1, Layout::of(3, 3));
    let (subscribers, publisher) = (absent_subscribers(&mut world), world.client_on(0, true));
    world.post(publisher, QoS::ExactlyOnce, false);
    world.await_answers(publisher);

    // The second request is the first read, so all snapshots have been taken.
    let failed = back_up(&mut world, |world, requests| {
        if requests > 1 {
            world.nodes[1].kill();
        }
    });
    assert!(matches!(failed, Err(backup::Error::Shard { .. })), "{failed:?}");

    // The first new leader has failed it, and the election of another would fail the next.
    world.wait("a shard has no new leader", |world| {
        world.status(0).shards.iter().all(|it| it.leader.as_deref().is_some_and(|it| it != "1"))
    });
    let archive = back_up(&mut world, |_, _| ()).unwrap();
    assert_eq!(queued_after_restore(&world, &archive, &subscribers), [1; 3]);
}

#[test]
fn a_backup_has_the_users_roles_bans_and_audit_trail() {
    let mut world = World::formed(0, Layout { has_directory: true, ..Layout::of(3, 3) });
    let [kept, banned, deleted] =
        ["device-1@acme", "device-2@acme", "device-3@acme"].map(|it| Credentials::new(it, it));
    let users = [&kept, &banned, &deleted].map(|it| put_user(it, &["sensor"]));
    let ban = Change::PutBan(BanKind::User, banned.user.as_str().into(), None, None);
    let revocations = [ban, Change::DeleteUser(deleted.user.as_str().into())];
    for change in [put_role("sensor", &["t"], &["t"])].into_iter().chain(users).chain(revocations) {
        world.insist(change).unwrap();
    }
    let visit = world.log_in(1, &kept, hello(true));
    assert!(world.watch(visit, "t"));
    world.hang_up(visit);
    let publisher = world.log_in(2, &Credentials::new("guest@acme", "guest"), hello(false));
    assert_eq!(world.tell(publisher, "t", "queued"), Some(Reason::Success));

    let archive = back_up(&mut world, |_, _| ()).unwrap();
    let mut lone = restored(&world, &archive);
    let visits = [kept, banned, deleted].map(|it| lone.log_in(0, &it, hello(true)));
    let verdicts = visits.map(|it| lone.visit(it).connack.unwrap().1);
    assert_eq!(verdicts, [Reason::Success, Reason::Banned, Reason::BadUserNameOrPassword]);
    assert_eq!(lone.tell(visits[0], "u", "refused"), Some(Reason::NotAuthorized));
    assert_eq!(lone.visit(visits[0]).payloads(), ["queued"]);
    let trail = lone.consult(Question::Audit { before: u64::MAX, tenant: None, limit: 100 });
    assert!(matches!(&trail, Answer::Audit(entries, None) if entries.len() == 6), "{trail:?}");
}

/// Backs up through node 0. It calls `meanwhile` every millisecond, with the number of requests that
/// the backup has made.
fn back_up(
    world: &mut World,
    mut meanwhile: impl FnMut(&mut World, usize),
) -> Result<Vec<u8>, backup::Error> {
    let (requests, mut count) = (RefCell::new(Vec::new()), 0);
    let mut taking = pin!(async {
        let mut backup = Backup::begin(|request| requests.borrow_mut().push(request)).await?;
        let mut archive = Vec::new();
        while let Some(bytes) = backup.next().await? {
            archive.extend(bytes);
        }
        Ok(archive)
    });
    for _ in 0..40 * SECOND / MILLISECOND {
        if let Poll::Ready(end) = taking.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return end;
        }
        for request in requests.take() {
            world.nodes[0].process.as_mut().unwrap().submit(request);
            count += 1;
        }
        meanwhile(world, count);
        world.run_for(MILLISECOND);
    }
    world.give_up("the backup does not end")
}

/// Opens a store from `archive`, and returns how many messages it has queued for each of `clients`.
fn queued_after_restore(world: &World, archive: &[u8], clients: &[usize]) -> Vec<u64> {
    let mut lone = restored(world, archive);
    let queued = clients.iter().map(|client| {
        let report =
            audit::call(&mut lone, 0, |reply| Request::ReadSession(client_id(*client), reply));
        report.unwrap().unwrap().queued
    });
    queued.collect()
}

fn restored(world: &World, archive: &[u8]) -> World {
    let mut lone = World::new(0, Layout { nodes: 1, replicas: 1, ..world.layout.clone() });
    lone.wipe(0);
    let storage = lone.nodes[0].disks.open(world.layout.durability, 1, 0).unwrap();
    backup::restore_onto(&mut Reader::open(archive).unwrap(), storage, Timestamp(0), |_| ())
        .unwrap();
    lone.boot(0);
    lone
}

/// A subscriber that is away, for the shards of each node.
fn absent_subscribers(world: &mut World) -> [usize; 3] {
    [0, 1, 2].map(|node| {
        let client = world.client_under(node, node);
        world.listen(client, "t");
        world.disconnect(client, true);
        client
    })
}
