//! Queues have no cap by default. One that takes most of the volume refuses only its own.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};
use serde_json::{Value, json};

use crate::harness::{
    Broker, Cluster, MIB, Setup, Stop, Volume, each, eventually, expect_numbers, message, messages,
    padded, persistent,
};

const VOLUME_BYTES: u64 = 256 * MIB;
/// What is above the watermark and the reserve.
const USABLE_BYTES: u64 = VOLUME_BYTES - VOLUME_BYTES / 5 - VOLUME_BYTES / 8;
const JOB_BYTES: usize = 200_000;

fn job(topic: &str, number: usize) -> Publish {
    padded(message(topic, 1, number), JOB_BYTES)
}

fn setup(volume: &Volume, toml: &str) -> Setup {
    Setup::new(&format!("node.data_dir = {:?}\n{toml}", volume.path("data")))
}

/// Publishes from `first` on, and returns the number of the job that is refused for its queue.
async fn fill(writer: &mut Client, topic: &str, first: usize) -> usize {
    for number in first..VOLUME_BYTES as usize / JOB_BYTES {
        match writer.try_publish(job(topic, number)).await.unwrap() {
            0 => {}
            0x97 => return number,
            code => panic!("job {number} got {code:#x}"),
        }
    }
    panic!("no job was refused");
}

async fn large_queues(broker: &Broker) -> Vec<Value> {
    let status = broker.call("GET", "status").await;
    assert_eq!(status["low_on_space"], false);
    let listed = status["large_queues"].as_array().unwrap().iter();
    listed.map(|it| json!([it["kind"], it["name"], it["refusing"]])).collect()
}

async fn output(broker: &Broker, args: &[&str]) -> String {
    String::from_utf8(broker.setup.keelmq(args).await.stdout).unwrap()
}

#[tokio::test]
async fn more_than_a_gibibyte_waits_for_an_offline_session_and_in_a_stream() {
    const COUNT: usize = 325;
    let stream = "[[streams]]\nname = 'week'\nfilter = 'bulk'\nmax_age = '7d'";
    let broker = Broker::start(stream).await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "bulk", 1).await;
    let mut writer = broker.client("writer").await;
    for number in 0..COUNT {
        let mut message = message("bulk", 1, number);
        message.payload.extend_from_slice(&vec![b' '; 4_000_000]);
        writer.publish(message).await.unwrap();
    }
    let stream = &broker.call("GET", "streams").await["streams"][0];
    assert_eq!((&stream["depth"], &stream["max_bytes"]), (&json!(COUNT), &Value::Null));
    expect_numbers(&mut broker.connect(persistent(Version::V5, "away")).await, 0..COUNT).await;
    assert_eq!(broker.status().await.dropped, 0);
}

#[tokio::test]
async fn an_abandoned_session_is_named_early_and_then_stops_only_its_own_publishers() {
    let volume = Volume::new(VOLUME_BYTES);
    let mut broker = setup(&volume, "").start().await;
    broker.subscribe_and_leave(persistent(Version::V5, "gone \"7\""), "jobs/#", 1).await;
    let mut other = broker.subscriber(persistent(Version::V5, "other"), "else", 1).await;
    let mut writer = broker.client("writer").await;

    let early = (USABLE_BYTES / 3) as usize / JOB_BYTES;
    writer.publish_all((0..early).map(|number| job("jobs/a", number))).await.unwrap();
    broker.logged(&["WARN", "gone", "will be refused"]).await;
    assert_eq!(large_queues(&broker).await, [json!(["session", "gone \"7\"", false])]);
    assert!(output(&broker, &["status"]).await.contains("Warning: the session gone \"7\" holds"));

    let stored = fill(&mut writer, "jobs/a", early).await;
    assert!((stored * JOB_BYTES) as u64 > USABLE_BYTES / 2, "only {stored} jobs fitted");
    broker.logged(&["WARN", "gone", "are refused"]).await;
    assert_eq!(large_queues(&broker).await, [json!(["session", "gone \"7\"", true])]);
    let (_, metrics) =
        broker.http_get("/metrics", Some(&format!("Bearer {}", broker.token()))).await;
    let refusing = r#"keelmq_large_queue_refusing{kind="session",name="gone \"7\""} 1"#;
    let size = r#"keelmq_large_queue_bytes{kind="session",name="gone \"7\""} "#;
    assert!(metrics.contains(refusing) && metrics.contains(size), "{metrics}");

    // What is refused reaches nobody, and what the queue is not owed goes on.
    let mut live = broker.subscriber(Connect::new(Version::V5, "live"), "jobs/#", 1).await;
    assert_eq!(writer.try_publish(message("jobs/b", 2, 9).retain()).await.unwrap(), 0x97);
    let mut old = broker.connect(Connect::new(Version::V311, "old")).await;
    old.send(message("jobs/b", 1, 9).id(1)).await.unwrap();
    assert_eq!(old.expect_closed().await.unwrap(), None);
    writer.publish(message("jobs/b", 0, 0)).await.unwrap();
    expect_numbers(&mut live, 0..1).await;
    writer.publish_all((0..20).map(|number| job("else", number))).await.unwrap();
    expect_numbers(&mut other, 0..20).await;
    let status = broker.status().await;
    assert_eq!((status.retained, status.dropped, status.dropped_by_cause["disk_full"]), (0, 3, 3));

    // A restart gives some space back, and the bound holds again as soon as that is used.
    broker.restart(Stop::Kill).await;
    let mut writer = broker.client("writer").await;
    let stored = fill(&mut writer, "jobs/a", stored).await;
    assert_eq!(large_queues(&broker).await, [json!(["session", "gone \"7\"", true])]);

    let mut returned = broker.connect(persistent(Version::V5, "gone \"7\"")).await;
    expect_numbers(&mut returned, 0..stored).await;
    broker.logged(&["INFO", "gone", "takes publishes again"]).await;
    eventually("a publish to be taken", async || writer.publish(job("jobs/a", 0)).await).await;
    assert_eq!(large_queues(&broker).await, [Value::Null; 0]);
}

#[test]
fn a_declared_queue_or_a_stream_that_takes_most_of_the_volume_refuses_until_it_is_purged() {
    let queue = ("[[queues]]\ngroup = 'g'", "group", "$share/g/jobs", "purge");
    let stream = ("[[streams]]\nname = 'g'", "stream", "g", "purge-stream");
    each([queue, stream], async |(section, kind, name, purge)| {
        let volume = Volume::new(VOLUME_BYTES);
        let broker = setup(&volume, &format!("{section}\nfilter = 'jobs'")).start().await;
        let mut other = broker.subscriber(persistent(Version::V5, "other"), "else", 1).await;
        let mut writer = broker.client("writer").await;
        let stored = fill(&mut writer, "jobs", 0).await;
        assert_eq!(large_queues(&broker).await, [json!([kind, name, true])]);
        writer.publish_all(messages("else", 1, 0..10)).await.unwrap();
        expect_numbers(&mut other, 0..10).await;

        assert_eq!(output(&broker, &["queues", purge, "g"]).await, format!("Removed: {stored}.\n"));
        eventually("a publish to be taken", async || writer.publish(job("jobs", 0)).await).await;
    });
}

#[tokio::test]
async fn a_cap_that_the_volume_has_room_for_keeps_its_meaning() {
    let volume = Volume::new(VOLUME_BYTES);
    let broker = setup(&volume, "limits.max_queue_messages = 500").start().await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    let mut writer = broker.client("writer").await;
    writer.publish_all((0..500).map(|number| job("jobs", number))).await.unwrap();
    // The queue now has more than three times the room that this leaves.
    let room = async || {
        let stats = broker.call("GET", "stats").await;
        stats["nodes"][0]["disk_free_bytes"].as_u64().unwrap() - VOLUME_BYTES / 5
    };
    let filler = vec![1; room().await.saturating_sub(20 * MIB) as usize];
    std::fs::write(volume.path("filler"), filler).unwrap();
    for number in 500..505 {
        writer.publish(job("jobs", number)).await.unwrap();
        assert_eq!(large_queues(&broker).await, [Value::Null; 0]);
    }
    assert_eq!(broker.status().await.dropped_by_cause["overflow"], 5);
}

#[tokio::test]
async fn a_queue_that_compresses_well_counts_by_what_it_takes_beside_other_files() {
    let volume = Volume::new(VOLUME_BYTES);
    std::fs::write(volume.path("other"), vec![1; USABLE_BYTES as usize - 50 * MIB as usize])
        .unwrap();
    let broker = setup(&volume, "").start().await;
    broker.subscribe_and_leave(persistent(Version::V5, "away"), "jobs", 1).await;
    let mut writer = broker.client("writer").await;
    for _ in 0..800 {
        writer.publish(Publish::new("jobs", vec![b' '; JOB_BYTES]).qos(1)).await.unwrap();
    }
    assert_eq!(broker.session("away").await.unwrap().queued, 800);
}

#[test]
fn a_wide_filter_refuses_only_what_its_subscriber_may_read() {
    each(["#", "$share/g/#"], async |filter| {
        let volume = Volume::new(VOLUME_BYTES);
        let setup = setup(&volume, "auth.acl_file = 'acl'\nauth.allow_anonymous = true");
        setup.write("acl", "topic write #\npattern read %c");
        let broker = setup.start().await;
        broker.subscribe_and_leave(persistent(Version::V5, "gone"), filter, 1).await;
        let mut other = broker.subscriber(persistent(Version::V5, "other"), "#", 1).await;
        let mut writer = broker.client("writer").await;
        fill(&mut writer, "gone", 0).await;
        writer.publish_all(messages("other", 1, 0..10)).await.unwrap();
        expect_numbers(&mut other, 0..10).await;
    });
}

#[tokio::test]
async fn every_node_refuses_for_a_large_queue_whichever_leads_its_shard() {
    let volumes = [(); 3].map(|()| Volume::new(VOLUME_BYTES));
    let mut cluster = Cluster::prepare(3, "storage.shards = 1");
    for (index, volume) in volumes.iter().enumerate() {
        let toml = format!("node.data_dir = {:?}\n{}", volume.path("data"), cluster.config(index));
        cluster[index].setup.configure(&toml);
        cluster[index].spawn();
    }
    cluster.settle(3).await;
    cluster[0].subscribe_and_leave(persistent(Version::V5, "gone"), "jobs", 1).await;
    let mut stored = 0;
    for node in &cluster.nodes {
        let mut writer = node.client("writer").await;
        stored = fill(&mut writer, "jobs", stored).await;
        assert_eq!(large_queues(node).await, [json!(["session", "gone", true])]);
        let mut other = node.subscriber(persistent(Version::V5, "other"), "else", 1).await;
        writer.publish(message("else", 1, 7)).await.unwrap();
        expect_numbers(&mut other, 7..8).await;
    }

    let leader = cluster.settle(3).await.shards[0].leader.clone().unwrap();
    cluster[leader[1..].parse().unwrap()].stop(Stop::Kill).await;
    cluster.settle(2).await;
    let left = Vec::from_iter(cluster.nodes.iter().filter(|node| node.is_started()));
    for node in &left {
        stored = fill(&mut node.client("writer").await, "jobs", stored).await;
        assert_eq!(large_queues(node).await, [json!(["session", "gone", true])]);
    }
    expect_numbers(&mut left[0].connect(persistent(Version::V5, "gone")).await, 0..stored).await;
    for node in left {
        let mut writer = node.client("writer").await;
        eventually("a publish to be taken", async || writer.publish(job("jobs", 0)).await).await;
    }
}
