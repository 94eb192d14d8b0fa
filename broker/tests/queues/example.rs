//! The Paho workers of `examples/workers`, as they are.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;

use keelmq_conformance::wire::{Publish, Version};
use tokio::process::{Child, Command};

use crate::harness::{Broker, Stop, command, eventually, persistent};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const NAMES: [&str; 3] = ["a", "b", "c"];

fn start(broker: &Broker, name: &str) -> Child {
    let python = Path::new(ROOT).join("target/python/bin/python");
    assert!(python.exists(), "`./x test` or `./x lint` installs Paho in target/python");
    let port = broker.setup.address(0).port().to_string();
    let mut worker = Command::from(command(python));
    worker.arg(format!("{ROOT}/examples/workers/worker.py")).args([name, "--port", &port]);
    worker.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap()
}

#[tokio::test]
async fn paho_workers_do_every_job_and_dead_letter_the_poison() {
    let mut broker = Broker::start(include_str!("../../../examples/workers/keelmq.toml")).await;
    let collector = || persistent(Version::V5, "collector");
    broker.subscribe_and_leave(collector(), "results/+", 1).await;
    broker.subscribe_and_leave(collector(), "dead/#", 1).await;
    let workers = NAMES.map(|name| start(&broker, name));
    broker.status_where(|status| status.subscriptions == 5).await;
    drop(workers);
    broker.status_where(|status| status.connections == 0).await;

    let job = |id: usize, text: String| Publish::new(format!("jobs/{id}"), text).qos(1);
    let text = |id: usize| if id == 50 { "poison".into() } else { id.to_string() };
    broker.publish((2..200).map(|id| job(id, text(id)))).await;
    broker.restart(Stop::Kill).await;

    let (mut workers, mut crashes) = (NAMES.map(|name| start(&broker, name)), 0);
    eventually("an empty queue", async || {
        for (worker, name) in workers.iter_mut().zip(NAMES) {
            if worker.try_wait().unwrap().is_some() {
                let dead = std::mem::replace(worker, start(&broker, name));
                let error = String::from_utf8(dead.wait_with_output().await.unwrap().stderr);
                assert!(error.as_ref().unwrap().contains("b'poison'"), "{error:?}");
                crashes += 1;
            }
        }
        let queue = broker.call("GET", "queues/workers").await;
        if queue["depth"] == 0 && crashes >= 3 { Ok(()) } else { Err((crashes, queue)) }
    })
    .await;
    assert_eq!(
        (crashes, &broker.call("GET", "queues/workers").await["dead_lettered"]),
        (3, &1.into())
    );

    // A job that was under way in a crash may have been done twice.
    let (mut collector, mut found) = (broker.connect(collector()).await, BTreeMap::new());
    while found.len() < 198 {
        let Publish { topic, payload, .. } = collector.receive().await.unwrap();
        found.insert(topic, String::from_utf8(payload).unwrap());
    }
    assert_eq!(found["dead/jobs/50"], "poison");
    for id in (2..200).filter(|id| *id != 50) {
        let factors = found[&format!("results/{id}")].split(' ');
        assert_eq!(factors.map(|it| it.parse::<usize>().unwrap()).product::<usize>(), id);
    }
}
