//! KeelMQ passes every case of the conformance suite, with nothing left to leniency.

pub mod harness;

use std::collections::BTreeSet;

use harness::{Authority, Broker, PATIENCE, Setup, each};
use keelmq_conformance::report::Outcome;
use keelmq_conformance::suite::Suite;
use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Version};

/// These test how a broker turns down what it does not support.
const NOT_APPLICABLE: &[&str] = &[
    "a refused identifier ends the connection",
    "a refused login ends the connection",
    "refuses a retained will when it retains nothing",
    "refuses a will above the maximum qos",
    "rejects a message above the maximum qos",
    "rejects a retained message when it retains nothing",
    "rejects an alias when it allows none",
];

const WEBSOCKET_ONLY: &[&str] = &[
    "a text frame ends the connection",
    "packets need not line up with frames",
    "the broker selects the subprotocol mqtt",
];

async fn passes_every_case(target: Target) {
    let mut skippable = BTreeSet::from_iter(NOT_APPLICABLE.iter().copied());
    if !target.transport.is_websocket() {
        skippable.extend(WEBSOCKET_ONLY);
    }
    let suite = Suite { strict: true, timeout: PATIENCE / 3, ..Suite::new(vec![target]) };
    let report = suite.run().await.unwrap();
    assert_eq!(report.summary.failed, 0, "{report}");
    let skipped = report.with_outcome(Outcome::Skipped).map(|case| case.name.as_str());
    assert_eq!(skipped.collect::<BTreeSet<_>>(), skippable, "{report}");
    assert!(report.cases.iter().all(|case| case.cleaned_up), "{report}");
}

#[test]
fn every_case_passes_on_every_transport() {
    let authority = Authority::new("conformance");
    let (tls, websocket) = (authority.server().toml(), "transport = 'websocket'\n");
    each(["mqtt", "mqtts", "ws", "wss"], async |scheme| {
        let keys = match scheme {
            "mqtt" => "",
            "mqtts" => &tls,
            "ws" => websocket,
            _ => &format!("{tls}{websocket}"),
        };
        let broker = Broker::start(&format!("[[listeners]]\n{keys}")).await;
        let url = broker.setup.url(0);
        assert!(url.starts_with(&format!("{scheme}:")));
        passes_every_case(Target::new(&url, &authority.options(None)).unwrap()).await;
    });
}

#[tokio::test]
async fn the_cases_that_need_other_settings_pass_with_them() {
    let setup = Setup::new("auth.password_file = 'passwd'\nlimits.max_topic_aliases = 0");
    assert!(setup.passwd(&["user", "--scram"], "secret").status.success());
    let broker = setup.start().await;
    let target = broker.setup.url(0).replace("//", "//user:secret@").parse().unwrap();
    let mut suite = Suite { strict: true, timeout: PATIENCE, ..Suite::new(vec![target]) };
    suite.selection.names = vec!["a refused login".into(), "when it allows none".into()];
    let report = suite.run().await.unwrap();
    assert_eq!((report.summary.passed, report.cases.len()), (3, 3), "{report}");
}

/// The standard leaves Server Keep Alive to the server, so the suite has no case for it.
#[tokio::test]
async fn a_capped_keep_alive_is_announced_and_enforced_in_mqtt_5_only() {
    let broker = Broker::start("limits.max_keep_alive = '2s'").await;
    let mut old = broker.connect(Connect::new(Version::V311, "old").keep_alive(0)).await;
    let mut clients = Vec::new();
    for (asked, imposed) in [(0, Some(2)), (2, None), (3, Some(2)), (u16::MAX, Some(2))] {
        let client = broker.connect(Connect::new(Version::V5, "").keep_alive(asked)).await;
        assert_eq!(client.connack.properties.server_keep_alive(), imposed, "asked for {asked}");
        clients.push(client);
    }
    for mut client in clients {
        assert_eq!(client.expect_closed().await.unwrap().unwrap().code, 0x8D);
    }
    old.ping().await.unwrap();
}
