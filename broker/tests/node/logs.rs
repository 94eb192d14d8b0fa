//! The log stays small and readable, whatever clients do.

use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{Broker, Line, Stop, each, eventually};

/// How many events these lines stand for.
fn events(lines: &[Line]) -> u64 {
    let count = |line: &Line| line.fields["repeats"].as_u64().or(line.fields["similar"].as_u64());
    lines.iter().map(|line| count(line).unwrap_or(1)).sum()
}

async fn fight(broker: &Broker, takeovers: u64) {
    let mut holder = broker.client("twin").await;
    for _ in 0..takeovers {
        let mut loser = std::mem::replace(&mut holder, broker.client("twin").await);
        loser.expect_closed().await.unwrap();
    }
    holder.disconnect().await.unwrap();
}

async fn send_garbage(broker: &Broker, client_id: &str) {
    let mut client = broker.connect(Connect::new(Version::V5, client_id)).await;
    client.send(vec![0, 0]).await.unwrap();
    client.expect_closed().await.unwrap();
}

#[tokio::test]
async fn a_fight_over_a_client_id_is_one_line_and_then_counts() {
    let mut broker = Broker::start("").await;
    fight(&broker, 200).await;
    let lines = eventually("a count, although the fight is over", async || {
        let lines = broker.lines_with(&["twin"]);
        if events(&lines) == 200 { Ok(lines) } else { Err(lines) }
    })
    .await;
    assert!(lines[0].fields["repeats"].is_null(), "{lines:?}");
    assert!(lines[1..].iter().all(|line| line.fields["repeats"].is_u64()), "{lines:?}");
    assert!(lines.len() < 10, "{lines:?}");

    fight(&broker, 50).await;
    broker.stop(Stop::Term).await;
    assert_eq!(events(&broker.lines_with(&["twin"])), 250);
}

#[tokio::test]
async fn a_flood_with_changing_ids_is_counted_and_hides_no_other_kind() {
    let mut broker = Broker::start("").await;
    for number in 0..1000 {
        send_garbage(&broker, &format!("flood-{number}")).await;
    }
    fight(&broker, 1).await;
    broker.stop(Stop::Term).await;
    let lines = broker.lines_with(&["flood-"]);
    assert!(lines.len() < 500, "{} lines", lines.len());
    assert_eq!((events(&lines), broker.lines_with(&["twin"]).len()), (1000, 1));
}

#[tokio::test]
async fn the_debug_level_and_an_operator_s_changes_keep_every_line() {
    let mut broker = Broker::start("").await;
    for _ in 0..19 {
        broker.call("POST", "reload").await;
    }
    broker.setup.configure("log.level = 'debug'");
    broker.call("POST", "reload").await;
    fight(&broker, 20).await;
    broker.stop(Stop::Term).await;
    for words in [&["reloaded the config"][..], &["admin request"], &["twin", "0x8E"]] {
        assert_eq!(broker.lines_with(words).len(), 20, "{words:?}");
    }
}

#[test]
fn a_long_id_is_cut_and_its_commands_are_escaped() {
    each(["text", "json"], async |format| {
        let broker = Broker::start(&format!("log.format = '{format}'")).await;
        let commands = ['\r', '\u{7f}', '\u{9b}', '\u{2028}', '\u{202e}'];
        let id = format!("long{}{}", String::from_iter(commands), "é".repeat(30_000));
        send_garbage(&broker, &id).await;
        let line = broker.logged(&["long", "é…", "127.0.0.1"]).await;
        assert!(line.text.len() < 2000 && !line.text.contains(commands), "{line:?}");
        assert_eq!(line.fields.is_object(), format == "json");
    });
}
