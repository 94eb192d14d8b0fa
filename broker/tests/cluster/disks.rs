//! One node's syncs hang, fail or are slow. `simulation/tests/sim/sickness.rs` has how long that takes.

use keelmq_conformance::wire::Version;

use crate::assert_all_pairs_deliver;
use crate::harness::{Broker, Cluster, Syncs, expect_numbers, messages, persistent};

#[tokio::test]
async fn a_sick_node_gives_up_its_leads_or_its_clients_and_comes_back_by_itself() {
    let mut cluster = Cluster::prepare(3, "storage.shards = 6");
    cluster[2].setup.tamper_with_syncs();
    cluster.nodes.iter_mut().for_each(Broker::spawn);
    let status = cluster.settle(3).await;
    let id = status.names_in("reader", |it| it.leader.as_deref() == Some("n2")).next().unwrap();
    let mut reader = cluster[0].subscriber(persistent(Version::V5, &id), "jobs", 1).await;

    for (round, syncs) in [Syncs::TakeMillis(900), Syncs::Hang, Syncs::Fail].into_iter().enumerate()
    {
        let mut client = cluster[2].client("local").await;
        cluster[2].setup.set_syncs(syncs);
        cluster[1].publish(messages("jobs", 1, round * 10..round * 10 + 10)).await;
        expect_numbers(&mut reader, round * 10..round * 10 + 10).await;
        if let Syncs::TakeMillis(_) = syncs {
            cluster[0]
                .cluster_where(|it| it.nodes[2].disk == "slow" && it.nodes[2].leads == 0)
                .await;
            client.ping().await.unwrap();
            continue;
        }
        assert_eq!(client.expect_closed().await.unwrap().unwrap().code, 0x9C);
        cluster[2].until_unready("disk").await;
        cluster[0].cluster_where(|it| it.nodes[2].disk == "failing" && it.problem.is_none()).await;
        cluster[2].setup.set_syncs(Syncs::Work);
        cluster[2].until_ready().await;
    }
    cluster.settle(3).await;
    assert_all_pairs_deliver(&cluster).await;
}
