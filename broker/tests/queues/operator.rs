//! The API, the commands and the metrics.

use serde_json::{Value, json};

use crate::dead_letters::{POLICY, refuse};
use crate::harness::{Broker, Stop, each, eventually, expect_numbers, message, messages};
use crate::replay::STREAM;
use crate::site::{SIZES, Site};
use crate::{GROUP, expect_silence, hold, worker};

/// Waits until the object at `pointer` in the answer has all the fields of `wanted`.
async fn expect(broker: &Broker, path: &str, pointer: &str, wanted: Value) -> Value {
    eventually(&format!("{path} to show {wanted}"), async || {
        let answer = broker.call("GET", path).await;
        let found = answer.pointer(pointer).cloned().unwrap_or_default();
        let is_met = wanted.as_object().unwrap().iter().all(|(key, value)| found[key] == *value);
        if is_met { Ok(found) } else { Err(answer) }
    })
    .await
}

async fn keelmq(broker: &Broker, args: &[&str]) -> String {
    let output = broker.setup.keelmq(&[&["queues"], args].concat()).await;
    assert!(output.status.success(), "{output:?}");
    let words = String::from_utf8(output.stdout).unwrap();
    Vec::from_iter(words.split_whitespace()).join(" ")
}

async fn expect_metrics(broker: &Broker, lines: &[&str]) {
    let (_, text) = broker.http_get("/metrics", Some(&format!("Bearer {}", broker.token()))).await;
    for line in lines {
        assert!(text.lines().any(|it| it == format!("keelmq_{line}")), "{line} is not in\n{text}");
    }
}

#[test]
fn a_group_shows_its_backlog_and_can_be_purged() {
    each(SIZES, async |size| {
        let site = Site::start(size, POLICY).await;
        let mut first = site.node(0).subscriber(worker("a", 2), GROUP, 1).await;
        site.node(1).subscribe_and_leave(worker("b", 1), "$share/other/jobs/#", 1).await;
        site.node(1).publish(messages("jobs", 1, 0..1500)).await;
        hold(&mut first, 2).await;
        drop(first);
        let mut member = site.node(1).connect(worker("a", 2)).await;
        let held = hold(&mut member, 2).await;

        let node = site.node(2);
        let figures = json!({"depth": 1500, "bytes": 15000, "inflight": 2, "redeliveries": 2});
        let queue = expect(node, "queues", "/queues/1", figures).await;
        let listed =
            json!([{"client_id": "a", "filter": "jobs/#", "connected": true, "inflight": 2}]);
        assert_eq!(queue["member_list"], listed);
        assert!(queue["oldest_age_seconds"].is_f64());
        assert_eq!(node.all_pages("queues?limit=1", "queues").await.len(), 2);
        assert!(keelmq(node, &[]).await.contains("workers 1/1 1500 14.6 KiB 2"));
        assert!(keelmq(node, &["show", "workers"]).await.ends_with("a yes 2 jobs/#"));
        let metrics = [
            r#"queue_messages{group="workers"} 1500"#,
            r#"queue_messages{group=""} 1500"#,
            r#"queue_redeliveries_total{group="workers"} 2"#,
        ];
        expect_metrics(node, &metrics).await;

        assert_eq!(keelmq(node, &["purge", "workers"]).await, "Removed: 1498.");
        for job in &held {
            member.acknowledge(job).await.unwrap();
        }
        node.expect_no_more(&mut member, "jobs", 1).await;
        let figures = json!({"depth": 0, "dead_lettered": 0, "dropped_by_cause": {"purged": 1498}});
        expect(node, "queues/workers", "", figures).await;
        assert_eq!(node.request("GET", "queues/nobody", None).await.0, 404);
    });
}

#[tokio::test]
async fn dead_letters_are_listed_and_go_back_to_their_group_alone() {
    const LIST: &str = "queues/workers/dead-letters";
    let mut broker = Broker::start(POLICY).await;
    let mut member = broker.subscriber(worker("w", 100), GROUP, 1).await;
    broker.publish(messages("jobs/a", 1, 0..700)).await;
    for _ in 0..700 {
        let job = member.expect_publish().await.unwrap();
        refuse(&mut member, &job).await;
    }
    member.unsubscribe(GROUP).await.unwrap();
    expect(&broker, "queues/workers", "", json!({"dead_letters": 700, "members": 0})).await;
    broker.restart(Stop::Kill).await;

    let all = broker.all_pages(&format!("{LIST}?limit=300"), "messages").await;
    assert!(
        all.iter().map(|it| it["payload"].as_str().unwrap().parse::<usize>().unwrap()).eq(0..700)
    );
    let first =
        json!({"id": 0, "reason": "refused", "count": 1, "topic": "jobs/a", "publisher": null});
    expect(&broker, LIST, "/messages/0", first).await;
    assert!(keelmq(&broker, &["dead-letters", "workers"]).await.contains("0 refused 1"));
    expect_metrics(&broker, &[r#"queue_dead_letters{group="workers"} 700"#]).await;
    assert_eq!(keelmq(&broker, &["delete", "workers", "jobs/#"]).await, "Removed: 0.");
    assert_eq!(broker.request("POST", &format!("{LIST}/retry"), None).await.0, 409);

    let mut member = broker.subscriber(worker("w", 100), GROUP, 1).await;
    let mut bystander = broker.subscriber(worker("b", 100), "#", 1).await;
    assert_eq!(keelmq(&broker, &["discard", "workers", "--id", "699"]).await, "Removed: 1.");
    assert_eq!(keelmq(&broker, &["retry", "workers", "--id", "0"]).await, "Sent back: 1. Left: 0.");
    expect_numbers(&mut member, 0..1).await;
    for (method, path, code) in
        [("POST", "/retry?id=0", 404), ("DELETE", "?id=699", 404), ("DELETE", "?ID=1", 400)]
    {
        assert_eq!(broker.request(method, &format!("{LIST}{path}"), None).await.0, code);
    }
    assert_eq!(
        broker.call("POST", &format!("{LIST}/retry")).await,
        json!({"retried": 698, "left": 0})
    );
    expect_numbers(&mut member, 1..698).await;
    expect_silence(&mut bystander).await;
    let job = member.expect_publish().await.unwrap();
    refuse(&mut member, &job).await;
    expect(&broker, LIST, "/messages/0", json!({"id": 700, "payload": "000698"})).await;
    assert_eq!(broker.call("DELETE", LIST).await, json!({"purged": 1}));
}

#[test]
fn delayed_messages_are_listed_in_order_and_can_be_cancelled() {
    each(SIZES, async |size| {
        let site = Site::start(size, "").await;
        let mut subscriber = site.node(0).subscriber(worker("s", 10), "soon", 1).await;
        for number in (0..25).rev() {
            let delayed = message(&format!("$delayed/{}/later", 1000 + 100 * number), 1, number);
            site.node(number).client(&format!("p{number}")).await.publish(delayed).await.unwrap();
        }
        let node = site.node(1);
        let all = node.all_pages("delayed?limit=4", "messages").await;
        let publishers = all.iter().map(|it| it["publisher"].as_str().unwrap());
        assert!(publishers.eq((0..25).map(|number| format!("p{number}"))), "{all:?}");
        assert!((900.0..=1005.0).contains(&all[0]["due_in_seconds"].as_f64().unwrap()));
        assert!(keelmq(node, &["delayed"]).await.contains("p0 later 000000"));
        expect_metrics(node, &["delayed_messages 25"]).await;

        node.publish(messages("$delayed/10/soon", 1, 0..2)).await;
        let id =
            node.call("GET", "delayed").await["messages"][0]["id"].as_str().unwrap().to_owned();
        assert_eq!(keelmq(site.node(2), &["cancel", &id]).await, "Cancelled.");
        for (id, code) in [(&*id, 404), ("1-200-1", 400), ("x", 400)] {
            assert_eq!(node.request("DELETE", &format!("delayed/{id}"), None).await.0, code);
        }
        expect_numbers(&mut subscriber, 1..2).await;
        expect(node, "delayed", "", json!({"pending": 25})).await;
    });
}

#[tokio::test]
async fn a_stream_follows_the_config_and_keeps_its_history_until_it_is_purged() {
    let mut broker = Broker::start("").await;
    let configure = async |broker: &mut Broker, toml: &str| {
        broker.setup.configure(toml);
        broker.call("POST", "reload").await;
        broker.call("GET", "streams").await
    };
    assert_eq!(configure(&mut broker, STREAM).await["streams"][0]["filter"], "sensors/#");
    broker.subscribe_and_leave(worker("r", 1), "$replay/earliest/#", 1).await;
    broker.publish(messages("sensors/a", 1, 0..1100)).await;
    let reader = json!([{"client_id": "r", "connected": false, "lag": 1100}]);
    expect(&broker, "streams", "/streams/0", json!({"depth": 1100, "reader_list": reader})).await;
    assert!(keelmq(&broker, &["streams"]).await.contains("telemetry 1100"));

    configure(&mut broker, "").await;
    broker.publish(messages("sensors/a", 1, 0..5)).await;
    expect(&broker, "streams", "/streams/0", json!({"depth": 1100, "filter": null})).await;
    assert_eq!(keelmq(&broker, &["purge-stream", "telemetry"]).await, "Removed: 1100.");
    expect_metrics(&broker, &[r#"stream_skipped_messages_total{stream="telemetry"} 1100"#]).await;
    broker.call("DELETE", "sessions/r").await;
    expect(&broker, "streams", "", json!({"streams": []})).await;
}

#[test]
fn a_policy_that_cannot_work_is_refused_with_its_key() {
    let stream = |name, filter| format!("[[streams]]\nname = '{name}'\nfilter = '{filter}'\n");
    for (toml, words) in [
        ("[[queues]]".into(), "queues[0].group"),
        ("[[queues]]\ngroup = 'a/b'".into(), "queues[0].group"),
        (POLICY.repeat(2), "taken by queues[0]"),
        (POLICY.replace("= 3", "= 0"), "queues[0].max_deliveries"),
        (POLICY.replace("'dead'", "'dead/#'"), "queues[0].dead_letter"),
        (POLICY.replace("'dead'", "'$delayed/1'"), "$delayed/"),
        (format!("{POLICY}dispatch = 'stiky'"), "did you mean \"sticky\""),
        (stream("a", "a/#/b"), "streams[0].filter"),
        (stream("a", "$share/g/a"), "$share/"),
        (stream("a", "a/+") + &stream("b", "+/b"), "shares \"a/b\" with the stream \"a\""),
    ] {
        let error = keelmq::Config::from_toml(&toml).unwrap_err().to_string();
        assert!(error.contains(words), "{toml}: {error}");
    }
}
