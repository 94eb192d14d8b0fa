//! Browsing and clearing retained messages.

use std::collections::{BTreeMap, BTreeSet};

use keelmq_conformance::wire::{Connect, Property, Publish, Version};
use serde_json::json;

use crate::column;
use crate::harness::{Broker, Stop, each, escape};

fn retained(topic: &str) -> Publish {
    Publish::new(topic, format!("at {topic}")).qos(1).retain()
}

#[test]
fn the_list_and_the_tree_agree_with_a_model() {
    each([1, 16], async |shards| {
        let seed = fastrand::u64(..);
        println!("seed {seed}");
        let (mut random, names) = (fastrand::Rng::with_seed(seed), ["", "a", "a b", "a-", "温"]);
        let mut topic =
            || Vec::from_iter((0..random.usize(1..4)).map(|_| names[random.usize(..5)]));
        let mut topics = BTreeSet::from_iter((0..80).map(|_| topic()));
        topics.remove(&vec![""]);
        let broker = Broker::start(&format!("storage.shards = {shards}")).await;
        broker.publish(topics.iter().map(|levels| retained(&levels.join("/")))).await;

        let listed = broker.all_pages("retained?limit=7", "messages").await;
        assert_eq!(
            column(&listed, "topic"),
            json!(Vec::from_iter(topics.iter().map(|it| it.join("/"))))
        );
        let mut parents = vec![vec![]];
        while let Some(parent) = parents.pop() {
            let mut children = BTreeMap::<&str, bool>::new();
            for rest in topics.iter().filter_map(|it| it.strip_prefix(&parent[..])) {
                rest.first()
                    .into_iter()
                    .for_each(|it| *children.entry(it).or_default() |= rest.len() > 1);
            }
            let query = format!("&parent={}", escape(&parent.join("/")));
            let path =
                format!("retained/tree?limit=2{}", if parent.is_empty() { "" } else { &query });
            let levels = broker.all_pages(&path, "levels").await;
            assert_eq!(column(&levels, "name"), json!(Vec::from_iter(children.keys())), "{path}");
            for (level, (name, has_children)) in levels.iter().zip(children) {
                let child = [&parent[..], &[name]].concat();
                let payload = topics.contains(&child).then(|| format!("at {}", child.join("/")));
                assert_eq!(level["message"]["payload"], json!(payload), "{level}");
                assert_eq!(level["has_children"], has_children, "{level}");
                parents.push(child);
            }
        }
    });
}

#[tokio::test]
async fn a_wide_level_is_paged_and_cleared_for_good() {
    let mut broker = Broker::start("storage.shards = 1").await;
    let names = Vec::from_iter((0..600).map(|n| format!("{n:03}")));
    let pairs =
        names.iter().flat_map(|name| [format!("site/{name}"), format!("site/{name}/state")]);
    broker.publish(pairs.chain(["site".into(), "$own/a".into()]).map(|it| retained(&it))).await;
    let levels = broker.all_pages("retained/tree?parent=site&limit=250", "levels").await;
    assert_eq!(column(&levels, "name"), json!(names));
    assert!(levels.iter().all(|it| it["has_children"] == true && it["message"].is_object()));
    assert_eq!(broker.all_pages("retained?limit=1000", "messages").await.len(), 1201);

    let mut watcher = broker.subscriber(Connect::new(Version::V5, ""), "site/007/state", 0).await;
    watcher.receive().await.unwrap();
    assert_eq!(broker.call("DELETE", "retained?filter=site/%2B/state").await["deleted"], 600);
    assert_eq!(watcher.receive().await.unwrap().payload, b"");
    assert_eq!(broker.call("DELETE", "retained?filter=site/000").await["deleted"], 1);
    assert_eq!(broker.call("DELETE", "retained?filter=site/000").await["deleted"], 0);
    broker.restart(Stop::Kill).await;
    assert_eq!(broker.status().await.retained, 601);
    let roots = broker.all_pages("retained/tree?", "levels").await;
    assert_eq!(column(&roots, "topic"), json!(["$own", "site"]));
}

#[tokio::test]
async fn large_properties_shorten_a_page() {
    let broker = Broker::start("").await;
    let topics = Vec::from_iter((0..5).map(|n| format!("t/{n}")));
    let heavy = |topic: &String| {
        let property = Property::user("name", "x".repeat(60_000));
        std::iter::repeat_n(property, 100).fold(retained(topic), Publish::with)
    };
    broker.publish(topics.iter().map(heavy)).await;
    let first = broker.call("GET", "retained/tree?parent=t").await;
    assert_eq!(column(first["levels"].as_array().unwrap(), "topic"), json!(topics[..2]));
    let all = broker.all_pages("retained?", "messages").await;
    assert_eq!(column(&all, "topic"), json!(topics));
}
