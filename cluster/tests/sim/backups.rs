//! Backups of a cluster whose links are slow enough for messages to overtake the cut.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use keelmq_protocol::QoS;
use keelmq_storage::backup::{self, Backup, Reader};
use keelmq_storage::disk::SimulatedDisk;
use keelmq_storage::request::Request;
use keelmq_storage::store::{Engine, Machine};
use keelmq_storage::time::Timestamp;
use tokio::sync::oneshot;

use crate::broker::Broker;
use crate::client::client_id;
use crate::network::Trouble;
use crate::node::Thread;
use crate::world::{Layout, World};
use crate::{MILLISECOND, SECOND};

impl World {
    /// Backs up through node 0, and calls `meanwhile` every millisecond.
    fn back_up(&mut self, mut meanwhile: impl FnMut(&mut Self)) -> Result<Vec<u8>, backup::Error> {
        let requests = RefCell::new(Vec::new());
        let mut taking = pin!(async {
            let mut backup = Backup::begin(|request| requests.borrow_mut().push(request)).await?;
            let mut archive = Vec::new();
            while let Some(bytes) = backup.next().await? {
                archive.extend(bytes);
            }
            Ok(archive)
        });
        for _ in 0..40 * SECOND / MILLISECOND {
            if let Poll::Ready(end) = taking.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return end;
            }
            self.nodes[0].broker().unwrap().requests.extend(requests.take());
            self.nodes[0].wake(Thread::Commit, 0);
            meanwhile(self);
            self.run_for(MILLISECOND);
        }
        panic!("the backup does not end")
    }

    /// Starts a lone node from `archive`, and returns how much each of `clients` is owed there.
    fn queued_after_restore(&self, archive: &[u8], clients: &[usize]) -> Vec<u64> {
        let (disk, wall) = (Arc::new(SimulatedDisk::new()), Timestamp(0));
        backup::restore_onto(&mut Reader::open(archive).unwrap(), disk.clone(), wall, |_| ())
            .unwrap();
        let settings = self.nodes[0].settings.store.clone();
        let (mut engine, time) = Engine::open(disk, settings, Broker::default(), wall).unwrap();
        let queued = clients.iter().map(|client| {
            let (reply, mut report) = oneshot::channel();
            engine.submit(Request::ReadSession(client_id(*client), reply), time.now).unwrap();
            engine.step(time).unwrap();
            report.try_recv().unwrap().unwrap().queued
        });
        queued.collect()
    }

    /// A subscriber that is away, for the shards of each node.
    fn absent_subscribers(&mut self) -> Vec<usize> {
        let subscribe = |node| {
            let client = self.client_under(node, node);
            self.listen(client, "t");
            self.disconnect(client, true);
            client
        };
        (0..3).map(subscribe).collect()
    }
}

/// A parcel that is in one of its targets and in no outbox, or that an outbox has let go of too
/// soon, leaves the subscribers with different numbers of messages.
#[test]
fn a_qos_2_message_is_in_a_backup_for_all_its_subscribers_or_for_none() {
    for seed in 0..12 {
        let mut world = World::formed(seed, Layout::of(3, [1, 3][seed as usize % 2]));
        let subscribers = world.absent_subscribers();
        let publishers = [0, 1, 2].map(|node| world.client_under(node, node));
        let mut publish = |world: &mut World| {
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
        let archive = world.back_up(&mut publish).unwrap();
        let queued = world.queued_after_restore(&archive, &subscribers);
        assert!(acknowledged > 0 && queued[0] >= acknowledged, "seed {seed}: {queued:?}");
        assert_eq!(queued, [queued[0]; 3], "seed {seed}");
    }
}

#[test]
fn a_backup_fails_if_a_leader_dies_and_the_next_one_is_whole() {
    let mut world = World::formed(1, Layout::of(3, 3));
    let (subscribers, publisher) = (world.absent_subscribers(), world.client_on(0, true));
    world.post(publisher, QoS::ExactlyOnce, false);
    world.await_answers(publisher);

    // The second request is the first read, so all snapshots have been taken.
    let mut requests = 0;
    let failed = world.back_up(|world| {
        requests += world.nodes[0].broker().unwrap().requests.len();
        if requests > 1 {
            world.nodes[1].kill();
        }
    });
    assert!(matches!(failed, Err(backup::Error::Shard { .. })), "{failed:?}");

    let archive = world.back_up(|_| ()).unwrap();
    assert_eq!(world.queued_after_restore(&archive, &subscribers), [1; 3]);
}
