//! Long workloads. The soak runs them at full size, and the node tests in small.

use std::time::{Duration, Instant};

use keelmq_conformance::wire::{Connect, Packet, Reason, Version, Will};

use crate::harness::{
    Broker, MIB, Stop, each, expect_numbers, message, messages, number, padded, persistent,
};

const ROUNDS: usize = 10;

/// Messages for sessions that are away. Each session has its own, so that no body is shared.
pub struct Backlog {
    pub sessions: usize,
    pub messages_each: usize,
    pub payload_bytes: usize,
}

#[derive(Debug, Default)]
pub struct BacklogCost {
    pub peak_rss_bytes: u64,
    /// From the start of the process to the first CONNACK.
    pub slowest_start: Duration,
}

impl Backlog {
    /// Queues it, with a kill and a clean stop on the way, and drains it.
    pub async fn run(&self) -> BacklogCost {
        let mut broker = Broker::start("").await;
        let mut cost = BacklogCost::default();
        let ids = Vec::from_iter((0..self.sessions).map(|index| format!("away-{index}")));
        for id in &ids {
            broker.subscribe_and_leave(persistent(Version::V5, id), id, 1).await;
        }
        let for_all = |number| ids.iter().map(move |id| message(id, 1, number));
        let all = (0..self.messages_each).flat_map(for_all);
        let started = Instant::now();
        broker.publish(all.map(|message| padded(message, self.payload_bytes))).await;
        println!("queued {} MiB in {:.1?}", broker.disk_bytes() / MIB, started.elapsed());

        for stop in [Stop::Kill, Stop::Term] {
            cost.note_memory(&broker);
            broker.stop(stop).await;
            let started = Instant::now();
            broker.resume().await;
            broker.client("first").await;
            println!("after {stop:?}, the first CONNACK came in {:.2?}", started.elapsed());
            cost.slowest_start = cost.slowest_start.max(started.elapsed());
            assert_eq!(broker.status().await.queued, (ids.len() * self.messages_each) as u64);
        }

        let started = Instant::now();
        each(&ids, async |id| self.drain(&broker, id).await);
        println!("drained in {:.1?}", started.elapsed());
        assert_eq!(broker.status_where(|status| status.queued == 0).await.dropped, 0);
        cost.note_memory(&broker);
        cost
    }

    async fn drain(&self, broker: &Broker, id: &str) {
        let mut client = broker.connect(persistent(Version::V5, id).keep_alive(0)).await;
        let mut due = messages(id, 1, 0..self.messages_each);
        let drained = client.receive_each(self.messages_each, |message| {
            let due = padded(due.next().unwrap(), self.payload_bytes);
            assert_eq!(number(&message), number(&due));
            assert!(message.payload == due.payload, "message {} is damaged", number(&due));
        });
        drained.await.unwrap();
        client.disconnect().await.unwrap();
    }
}

impl BacklogCost {
    fn note_memory(&mut self, broker: &Broker) {
        println!("peak RSS {} MiB", broker.peak_rss_bytes() / MIB);
        self.peak_rss_bytes = self.peak_rss_bytes.max(broker.peak_rss_bytes());
    }
}

/// Memory and disk after each round of a workload, in MiB.
#[derive(Debug, Default)]
pub struct Trend {
    rss: Vec<u64>,
    disk: Vec<u64>,
}

impl Trend {
    fn sample(&mut self, broker: &Broker) {
        self.rss.push(broker.rss_bytes() / MIB);
        self.disk.push(broker.disk_bytes() / MIB);
    }

    /// Both rise and fall with flushes, so this compares the low point of the last rounds with
    /// the high point of the first.
    pub fn assert_level(&self, tolerance_mib: u64) {
        println!("{self:?}");
        for samples in [&self.rss, &self.disk] {
            let early = samples[..4].iter().max().unwrap();
            let late = samples[ROUNDS - 3..].iter().min().unwrap();
            assert!(*late <= early + tolerance_mib, "it keeps growing: {self:?}");
        }
    }
}

/// QoS 1 messages that a persistent subscriber acknowledges as they come.
pub async fn acknowledged_traffic(count: usize, payload_bytes: usize) -> Trend {
    let broker = Broker::start("").await;
    let connect = persistent(Version::V5, "reader").keep_alive(0);
    let mut reader = broker.subscriber(connect, "stream", 1).await;
    let mut trend = Trend::default();
    for round in 0..ROUNDS {
        let numbers = round * count / ROUNDS..(round + 1) * count / ROUNDS;
        let stream = messages("stream", 1, numbers.clone()).map(|it| padded(it, payload_bytes));
        tokio::join!(broker.publish(stream), expect_numbers(&mut reader, numbers));
        trend.sample(&broker);
    }
    assert_eq!(broker.status_where(|status| status.queued == 0).await.dropped, 0);
    trend
}

#[derive(Clone, Copy)]
pub enum Visit {
    Clean,
    WithWill,
    Persistent,
}

/// Clients that each come once, under a random id, and subscribe to a filter of their own.
pub async fn client_churn(count: usize, id_bytes: usize, kinds: &[Visit]) -> Trend {
    churn_on(&[Broker::start("").await], count, id_bytes, kinds).await
}

/// The trend is that of the first broker.
pub async fn churn_on(brokers: &[Broker], count: usize, id_bytes: usize, kinds: &[Visit]) -> Trend {
    const AT_ONCE: usize = 100;
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut seeds = fastrand::Rng::with_seed(seed);
    let mut trend = Trend::default();
    for _ in 0..ROUNDS {
        each([(); AT_ONCE].map(|()| seeds.u64(..)), async |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            for _ in 0..count / ROUNDS / AT_ONCE {
                let id: String = (0..id_bytes).map(|_| random.alphanumeric()).collect();
                visit(random.choice(brokers).unwrap(), &id, *random.choice(kinds).unwrap()).await;
            }
        });
        brokers[0].status_where(|it| it.connections + it.sessions + it.subscriptions == 0).await;
        trend.sample(&brokers[0]);
    }
    trend
}

async fn visit(broker: &Broker, id: &str, kind: Visit) {
    let connect = Connect::new(Version::V5, id);
    let connect = match kind {
        Visit::Clean => connect,
        Visit::WithWill => connect.will(Will::new(id, "gone").qos(1)),
        Visit::Persistent => connect.persistent(1),
    };
    let mut client = broker.subscriber(connect, &format!("{id}/+"), 1).await;
    // The broker closes first, or the client ports would all end up in TIME_WAIT.
    let with_will = Reason::new(0x04);
    client.send(Packet::Disconnect(with_will)).await.unwrap();
    client.until_closed().await.unwrap();
}
