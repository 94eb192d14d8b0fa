//! Changes to the bridges of a broker that runs.

use keelmq::Config;

use crate::harness::{
    Broker, Setup, Stop, Wan, Weather, eventually, expect_numbers, files, messages, reserve_port,
};
use crate::site::*;

#[tokio::test]
async fn a_reload_adds_changes_and_removes_bridges() {
    let hub = Broker::start("").await;
    let [down, up] =
        [Weather::Down, Weather::Up].map(|it| Wan::start(hub.setup.address(0), ROUND_TRIP, it));
    let mut central = hub.subscriber(watcher(), "t/#", 1).await;
    let mut edge = Broker::start("").await;
    edge.reload(&bridge(down.address, OUT)).await;
    edge.publish(messages("t/a", 1, 0..10)).await;
    edge.reload(&bridge(up.address, OUT)).await;
    expect_numbers(&mut central, 0..10).await;

    // One that has not changed keeps its link, also through a reload that fails.
    let other = bridge(down.address, OUT).replace("'hub'", "'other'");
    edge.reload(&format!("{other}{}", bridge(up.address, OUT))).await;
    edge.reload(&bridge(up.address, &format!("{OUT}\nusername = 'u'\npassword_file = 'missing'")))
        .await;
    edge.logged(&["not reloaded", "bridges[0].password_file"]).await;
    edge.publish(messages("t/a", 1, 10..20)).await;
    expect_numbers(&mut central, 10..20).await;
    assert_eq!((up.attempts(), edge.session("$bridge/other").await.unwrap().queued), (1, 10));

    edge.drained().await;
    edge.reload("").await;
    hub.session_where("edge", |session| !session.connected).await;
    let status = edge.status().await;
    assert_eq!((status.sessions, status.queued, status.dropped), (2, 10, 0));
}

#[tokio::test]
async fn topics_that_are_no_longer_listed_are_given_up_on_both_sides() {
    let hub = Broker::start("").await;
    let toml = |filters: [&str; 2]| {
        let topics = filters.map(|it| format!("{{ filter = '{it}', direction = 'both' }}"));
        bridge(hub.setup.address(0), &format!("topics = [{}]", topics.join(", ")))
    };
    let mut edge = Broker::start(&toml(["a", "b"])).await;
    edge.until_state("1").await;
    edge.stop(Stop::Kill).await;
    edge.setup.configure(&toml(["b", "c"]));
    edge.resume().await;
    edge.logged(&["the link is up"]).await;
    assert_eq!(hub.session("edge").await.unwrap().subscriptions, 2);

    for (from, to) in [(&edge, &hub), (&hub, &edge)] {
        let mut client = to.subscriber(watcher(), "#", 1).await;
        from.publish(["a", "b", "c"].map(|topic| text(topic, topic))).await;
        assert_eq!(texts(&mut client, 2).await, ["b", "c"]);
    }
    assert_eq!(edge.status().await.dropped, 0);
}

#[tokio::test]
async fn a_start_without_the_bridge_keeps_its_queue_until_that_is_deleted() {
    let (_port, nowhere) = reserve_port();
    let mut edge = Broker::start(&bridge(nowhere, OUT)).await;
    edge.publish(messages("t/a", 1, 0..3)).await;
    let refused = edge.setup.keelmq(&["sessions", "delete", SESSION]).await;
    assert!(String::from_utf8_lossy(&refused.stderr).contains("a bridge runs on this session"));
    assert!(edge.lines_with(&["the config lacks"]).is_empty());

    edge.setup.configure("");
    edge.restart(Stop::Term).await;
    edge.logged(&["WARN", "the config lacks", SESSION]).await;
    assert_eq!(edge.session(SESSION).await.unwrap().queued, 3);
    assert!(edge.setup.keelmq(&["sessions", "delete", SESSION]).await.status.success());
    assert!(edge.session(SESSION).await.is_none());
}

#[tokio::test]
async fn a_bridge_s_queue_cannot_be_deleted_between_two_links() {
    let hub = Broker::start("").await;
    let wan = Wan::start(hub.setup.address(0), ROUND_TRIP, Weather::Up);
    // At this level each link has its line.
    let toml = format!("log.level = 'debug'\n{}", bridge(wan.address, OUT));
    let edge = Broker::start(&toml).await;
    edge.until_state("1").await;
    for links in 1..=20 {
        while edge.lines_with(&["the link is up"]).len() < links {
            assert_eq!(edge.request("DELETE", &format!("sessions/{SESSION}"), None).await.0, 409);
        }
        wan.cut();
    }
}

#[tokio::test]
async fn attempts_that_fail_write_nothing() {
    let (_port, nowhere) = reserve_port();
    let wan = Wan::start(nowhere, ROUND_TRIP, Weather::Down);
    let edge = Broker::start(&bridge(wan.address, OUT)).await;
    edge.until_state("0").await;
    eventually("sixty attempts without a write", async || {
        let (before, goal) = (files(&edge.setup.data_dir()), wan.attempts() + 60);
        eventually("attempts", async || (wan.attempts() >= goal).then_some(()).ok_or("few")).await;
        (files(&edge.setup.data_dir()) == before).then_some(()).ok_or("a write")
    })
    .await;
}

#[tokio::test]
async fn a_bad_bridge_is_named_with_its_cause() {
    let topic = |keys| format!("topics = [{{ {keys} }}]");
    for (url, more, message) in [
        ("hub:1883", OUT.into(), "bridges[0].url: must be a URL"),
        ("mqtt://u:hunter2@hub", OUT.into(), "bridges[0].url: must not hold a login"),
        ("mqtt://hub:70000", OUT.into(), "bridges[0].url: must have a port"),
        ("mqtt://hub/path", OUT.into(), "only with ws://"),
        ("mqtt://hub", String::new(), "bridges[0].topics: must list one"),
        ("mqtt://hub", topic("filter = 'a/#/b'"), "topics[0].filter: \"a/#/b\": # is not the last"),
        ("mqtt://hub", topic("filter = '#', remote_prefix = 'a'"), "remote_prefix: \"a#\""),
        ("mqtt://hub", topic("filter = 'a', local_prefix = '+/'"), "must not contain a wildcard"),
        ("mqtt://hub", topic("filter = '$share/g/a'"), "cannot join a shared subscription"),
        ("mqtt://hub", topic("filter = 'a', direction = 'up'"), "must be one of \"out\""),
        ("mqtt://hub", format!("{OUT}\ntls.ca_file = 'ca'"), "mqtt://hub:1883 has no TLS"),
        ("mqtts://hub", format!("{OUT}\ntls.cert = 'c'"), "needs both cert and key"),
        ("mqtt://hub", format!("{OUT}\npassword = 'hunter2'"), "username: must be set"),
        ("mqtt://hub", format!("{OUT}\nqueue_overflow = 'reject'"), "only if limits"),
        ("mqtt://hub", format!("{OUT}\n{}", bridge_at("ws://a", OUT)), "another bridge has this"),
    ] {
        let error = Config::from_toml(&bridge_at(url, &more)).expect_err(message).to_string();
        assert!(error.contains(message) && !error.contains("hunter2"), "{error}");
    }
    let setup = Setup::new(&bridge_at("wss://hub", &format!("{OUT}\ntls.ca_file = 'missing'")));
    assert!(setup.refusal().await.contains("bridges[0].tls.ca_file"));
    assert_eq!(setup.keelmq(&["check"]).await.status.code(), Some(1));
}
