//! Memory goes back to the system after a spike, although the broker is idle then.

use keelmq_conformance::wire::frame;

use crate::harness::{Broker, MIB, each, eventually};

#[test]
fn the_memory_of_unfinished_uploads_is_given_back() {
    // The allocator treats large blocks and smaller ones differently.
    each([(16, 8 * MIB), (400, MIB / 3)], async |(count, bytes)| {
        let broker = Broker::start("node.workers = 2").await;
        let before = broker.private_bytes();
        let mut upload = frame(0x30, &vec![1; bytes as usize]);
        upload.pop();
        let mut clients = Vec::new();
        for number in 0..count {
            let mut client = broker.client(&format!("uploader-{number}")).await;
            client.send(upload.clone()).await.unwrap();
            clients.push(client);
        }
        let growth_mib = || broker.private_bytes().saturating_sub(before) / MIB;
        let spike = async || Some(growth_mib()).filter(|it| *it > 100).ok_or_else(growth_mib);
        eventually("a spike", spike).await;
        drop(clients);
        let release = async || Some(growth_mib()).filter(|it| *it < 12).ok_or_else(growth_mib);
        eventually("the memory to go back", release).await;
    });
}
