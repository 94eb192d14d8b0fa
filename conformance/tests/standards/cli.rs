//! The `keelmq-conformance` command: its filters, output, reports and exit status.

use std::fs;

use keelmq_conformance::wire::Packet;
use serde_json::Value;
use tokio::process::Command;

use crate::mosquitto::Mosquitto;
use crate::proxy::{self, Fault};

/// The exit status, and all that it printed.
async fn conformance(args: &[&str]) -> (i32, String) {
    let program = env!("CARGO_BIN_EXE_keelmq-conformance");
    let output = Command::new(program).args(args).output().await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[tokio::test]
async fn filters_choose_the_cases() {
    let broker = Mosquitto::start("");
    let filters: [(&[&str], usize); 3] = [
        (&["--section", "3.11.3"], 1),
        (&["--statement", "MQTT-3.10.4-5"], 2),
        (&["--statement", "3.10.4-5", "--protocol", "3.1.1"], 1),
    ];
    for (filter, count) in filters {
        let (status, text) =
            conformance(&[&[&*broker.url(), "--timeout", "30s"], filter].concat()).await;
        assert_eq!(status, 0, "{text}");
        assert!(
            text.contains(&format!("Cases: {count} passed, 0 failed, 0 lenient, 0 skipped")),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_failure_is_explained_in_every_report_and_its_text_stays_text() {
    let (broker, folder) = (Mosquitto::start(""), tempfile::tempdir().unwrap());
    let garble = Fault::ToClient(|packet| {
        if let Packet::Publish(message) = packet {
            message.payload = b"<script>&\"\x1b[2J".into();
        }
    });
    let url = proxy::start(broker.address, garble, true).await.replace("//", "//user:secret@");
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let (json, junit, html) = (path("json"), path("junit"), path("html"));
    let filters = ["--case", "dup is not", "--case", "pingreq gets", "--protocol", "5"];
    let reports = ["--json", &json, "--junit", &junit, "--html", &html];
    let (status, text) =
        conformance(&[&[&url, "--timeout", "30s"], &filters[..], &reports].concat()).await;
    let [json, junit, html] = [json, junit, html].map(|path| fs::read_to_string(path).unwrap());

    assert_eq!(status, 1, "{text}");
    for report in [&text, &json, &junit, &html] {
        for part in
            ["3.3.1-3", "DUP describes this hop only", "expected the next message", "SUBACK"]
        {
            assert!(report.contains(part), "{part} is not in {report}");
        }
        assert!(!report.contains('\x1b') && !report.contains("secret"), "{report}");
    }
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!((&json["summary"]["passed"], &json["summary"]["failed"]), (&1.into(), &1.into()));
    let junit = roxmltree::Document::parse(&junit).unwrap();
    let count = |tag| junit.descendants().filter(|node| node.has_tag_name(tag)).count();
    assert_eq!((count("testcase"), count("failure")), (2, 1));
    assert!(!html.contains("<script"));
}

#[tokio::test]
async fn no_exchange_shows_the_password() {
    let broker = Mosquitto::start("");
    let refuse = Fault::ToClient(|packet| {
        if *packet == Packet::Pingresp {
            *packet = Packet::Pingreq;
        }
    });
    let url = proxy::start(broker.address, refuse, true).await + "/?token=~~~~~~~~";
    let login = ["-u", "user", "-P", "~~~~~~~~", "--timeout", "30s"];
    let (status, text) = conformance(&[&[&url, "--case", "at a time"], &login[..]].concat()).await;
    assert!(status == 1 && text.contains("password=***"), "{text}");
    assert!(!text.contains('~') && !text.contains(" 7e"), "{text}");
}

#[tokio::test]
async fn the_status_is_2_when_the_suite_cannot_run() {
    let (open, closed) = (Mosquitto::start(""), Mosquitto::start("allow_anonymous false"));
    let unheard = tokio::net::TcpSocket::new_v4().unwrap();
    unheard.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let unheard = format!("mqtt://{}", unheard.local_addr().unwrap());
    let attempts: [(&[&str], &str); 6] = [
        (&["--list", "--section", "9.9"], "no statement matches"),
        (&["http://127.0.0.1"], "unknown scheme"),
        (&[&unheard], "could not be opened"),
        (&[&closed.url()], "check --username and --password"),
        (&[&open.url(), "--section", "3.1,9.9"], "\"9.9\""),
        (&[&open.url(), "--prefix", "a/#"], "without wildcards"),
    ];
    for (args, cause) in attempts {
        let (status, text) = conformance(args).await;
        assert!(status == 2 && text.contains(cause), "{args:?} gave {status}: {text}");
    }
}

#[tokio::test]
async fn the_list_shows_cases_and_reasons() {
    let (status, text) = conformance(&["--list", "--protocol", "5", "--section", "4.5"]).await;
    assert_eq!(status, 0);
    assert!(text.contains("case: every subscriber gets a copy"), "{text}");
    assert!(text.contains("Binds only clients"), "{text}");
}

#[tokio::test]
async fn durability_passes_a_broker_that_nothing_kills() {
    let broker = Mosquitto::start("");
    let faults = ["--kill", "true", "--restart", "true", "--rounds", "1", "--rate", "50"];
    let (status, text) =
        conformance(&[&["durability", &broker.url(), "--json"], &faults[..]].concat()).await;
    assert_eq!(status, 0, "{text}");
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["faults"], 1);
}
