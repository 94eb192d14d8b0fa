//! Fleets of stored users with generated passwords.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use keelmq_conformance::wire::{Connect, Version};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::harness::{Broker, MIB, Stop};
use crate::scale::{connect_from_many_addresses, device};

#[tokio::test]
async fn a_million_users_stay_on_disk() {
    let mut broker = start().await;
    let (mut made, mut peaks, mut logins) = (0, Vec::new(), Vec::new());
    for count in [100_000, 1_000_000] {
        let started = Instant::now();
        logins.extend(import(&broker, std::mem::replace(&mut made, count)..count).last());
        let (took, importing) = (started.elapsed(), broker.peak_rss_bytes() / MIB);
        broker.restart(Stop::Kill).await;
        for login in &logins {
            broker.connect(login.clone()).await;
        }
        assert_eq!(broker.call("GET", "users?limit=1").await["total"], count);
        let restarted = broker.rss_bytes() / MIB;
        println!("{count} users: {took:.1?}, at most {importing} MiB, {restarted} after a restart");
        peaks.push(importing.max(restarted));
    }
    // At a tenth, RocksDB's buffers are not yet full. In memory, the users would take 250 MiB more.
    assert!(peaks[1] < peaks[0] + 100 && peaks[1] < 250, "{peaks:?}");
}

#[tokio::test]
async fn ten_thousand_devices_log_in_on_a_cold_node_within_five_seconds() {
    const AT_ONCE: usize = 500;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let mut broker = start().await;
    let logins = Vec::from_iter(import(&broker, 0..10_000));
    broker.restart(Stop::Term).await;

    let started = Instant::now();
    let log_in = async |first| {
        let mut clients = Vec::new();
        for (number, login) in logins.iter().enumerate().skip(first).step_by(AT_ONCE) {
            let client = connect_from_many_addresses(&broker, number, login.clone()).await;
            assert_eq!(clients.push_mut(client).connack.reason, 0);
        }
        clients
    };
    let _clients = join_all((0..AT_ONCE).map(log_in)).await;
    let took = started.elapsed();
    println!("10,000 devices have logged in after {took:.1?}");
    assert!(took < Duration::from_secs(5));
}

async fn start() -> Broker {
    let broker = Broker::start("auth.users = true").await;
    let role = json!({"publish": ["data/%u/#"], "subscribe": ["cmd/%u"]});
    assert_eq!(broker.request("PUT", "roles/device", Some(&role)).await.0, 200);
    broker
}

/// Returns the login of each device.
fn import(broker: &Broker, numbers: Range<usize>) -> impl Iterator<Item = Connect> + use<> {
    let out = format!("passwords-{}.csv", numbers.end);
    let names = String::from_iter(numbers.map(|number| device(number) + "\n"));
    broker.setup.write("fleet.csv", format!("name\n{names}"));
    let args = ["users", "import", "fleet.csv", "--role", "device", "--generate-passwords", &out];
    let output = broker.setup.command(&args).current_dir(broker.setup.path("")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = fs::read_to_string(broker.setup.path(&out)).unwrap();
    Vec::from_iter(text.lines().skip(1).map(String::from)).into_iter().map(|row| {
        let (name, password) = row.split_once(',').unwrap();
        Connect::new(Version::V5, name).login(name, password.to_owned())
    })
}
