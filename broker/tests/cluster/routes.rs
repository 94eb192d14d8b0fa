//! Subscription gossip.

use keelmq_conformance::wire::{Connect, Subscribe, Version};

use crate::assert_all_pairs_deliver;
use crate::harness::{
    Cluster, ClusterStatus, Stop, expect_numbers, message, messages, number, persistent,
};

#[tokio::test]
async fn a_publish_on_any_node_right_after_a_suback_arrives() {
    let cluster = Cluster::start(3, "").await;
    let mut publishers = [cluster[1].client("p1").await, cluster[2].client("p2").await];
    for connect in [Connect::new(Version::V5, "clean"), persistent(Version::V5, "kept")] {
        let (id, mut subscriber) = (connect.client_id.clone(), cluster[0].connect(connect).await);
        for index in 0..60 {
            let topic = format!("{id}/{index}");
            let filter = if index % 3 == 0 { format!("$share/g/{topic}") } else { topic.clone() };
            subscriber.subscribe(&filter, 1).await.unwrap();
            let publisher = &mut publishers[index % 2];
            assert_eq!(publisher.try_publish(message(&topic, 1, index)).await.unwrap(), 0);
            assert_eq!(number(&subscriber.receive().await.unwrap()), index);

            subscriber.unsubscribe(&filter).await.unwrap();
            let nobody = publisher.try_publish(message(&topic, 1, index)).await.unwrap();
            assert_eq!(nobody, 0x10, "the route has gone from that node too");
        }
    }
}

#[tokio::test]
async fn a_subscriber_ends_with_the_last_retained_value_whenever_it_comes() {
    let cluster = Cluster::start(3, "").await;
    let mut publisher = cluster[0].client("publisher").await;
    for round in 0..20 {
        let topic = format!("r/{round}");
        let connect = if round % 2 == 0 {
            Connect::new(Version::V5, &topic)
        } else {
            persistent(Version::V5, &topic)
        };
        let mut subscriber = cluster[1].connect(connect).await;
        let updates = messages(&topic, 1, 0..round + 1).map(|update| update.retain());
        let (published, subscribed) =
            tokio::join!(publisher.publish_all(updates), subscriber.subscribe(&topic, 1));
        published.and(subscribed).unwrap();
        // Its answer follows the retained messages.
        subscriber.subscribe("other", 0).await.unwrap();
        publisher.publish(message(&topic, 1, 999)).await.unwrap();
        let mut seen = Vec::new();
        while let value @ ..999 = number(&subscriber.receive().await.unwrap()) {
            seen.push(value);
        }
        assert!(seen.is_sorted() && seen.last() == Some(&round), "{seen:?}");
    }
}

#[tokio::test]
async fn every_pair_of_nodes_delivers_through_a_rolling_restart() {
    let mut cluster = Cluster::start(3, "").await;
    for (index, stop) in [(0, Stop::Term), (1, Stop::Kill), (2, Stop::Term)] {
        let (other, id) = ((index + 1) % 3, format!("stays-{index}"));
        let mut plain = cluster[other].subscriber(Connect::new(Version::V5, &id), &id, 1).await;
        let mut shared = cluster[other]
            .subscriber(Connect::new(Version::V5, ""), &format!("$share/g/{id}"), 1)
            .await;
        cluster[index].restart(stop).await;
        cluster[index].until_ready().await;
        cluster[index].publish(messages(&id, 1, 0..3)).await;
        expect_numbers(&mut plain, 0..3).await;
        expect_numbers(&mut shared, 0..3).await;
        assert_all_pairs_deliver(&cluster).await;
        cluster.settle(3).await;
    }
}

#[tokio::test]
async fn a_joining_node_fetches_all_filters_and_takes_its_share() {
    let mut cluster = Cluster::start(3, "storage.shards = 8").await;
    let mut subscribers = Vec::new();
    for connect in [Connect::new(Version::V5, "clean"), persistent(Version::V5, "kept")] {
        let filter = |index| format!("{}/{index}/+", connect.client_id);
        let all =
            (1..3000).fold(Subscribe::new(filter(0), 1), |all, index| all.and(filter(index), 1));
        let subscriber = subscribers.push_mut(cluster[0].connect(connect).await);
        subscriber.subscribe_with(all).await.unwrap();
    }
    cluster.add().spawn();
    cluster[3].until_ready().await;
    for (id, subscriber) in ["clean", "kept"].into_iter().zip(&mut subscribers) {
        cluster[3]
            .publish((0..30).map(|index| message(&format!("{id}/{}/a", index * 100), 1, index)))
            .await;
        expect_numbers(subscriber, 0..30).await;
    }
    cluster.settle(4).await;
    let is_even = |it: &ClusterStatus| it.nodes.iter().all(|it| (it.copies, it.leads) == (6, 2));
    cluster[0].cluster_where(is_even).await;
}
