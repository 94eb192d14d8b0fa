//! The `keelmq-bench` program. These tests judge what it reports, and never a speed.

use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::mosquitto::{Mosquitto, wait_until};
use crate::proxy::{self, Fate, PUBACK, PUBLISH};

struct Ended {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Ended {
    #[track_caller]
    fn json(&self, code: i32) -> Value {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    fn says(&self, code: i32, text: &str) {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(self.code == code && said.contains(text), "exit {}: {said}", self.code);
    }
}

fn start(args: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keelmq-bench"));
    command.args(args.split(' ')).current_dir(env!("CARGO_TARGET_TMPDIR"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Ended { code: output.status.code().unwrap(), stdout, stderr }
}

fn bench(args: &str) -> Ended {
    finish(start(args))
}

#[test]
fn every_scenario_gives_a_figure_without_loss() {
    let broker = Mosquitto::start("");
    let (url, pid) = (broker.url(), broker.pid());
    let args = format!("{url} --pid {pid} -d 1s --connections 3000 --backlog 4 --json");
    let report = bench(&args).json(0);
    let runs = report["runs"].as_array().unwrap();
    let names: Vec<_> = runs.iter().map(|run| run["scenario"].as_str().unwrap()).collect();
    let all = "firehose fan-out fleet fleet-1k durable-1 durable-1-1k durable-1-4k durable-2 \
               durable-fan-out durable-fan-out-16k crowd group backlog replay \
               ping durable-ping suback suback-wildcard idle";
    assert_eq!(names.join(" "), all);
    let [others @ .., replay, ping, durable_ping, plain, wildcard, idle] = &runs[..] else {
        unreachable!()
    };
    assert!(replay["skipped"].as_str().unwrap().contains("stream"));
    for run in others.iter().chain([ping, durable_ping]) {
        assert_eq!(run["loss"], json!({ "gaps": 0, "repeats": 0 }), "{run}");
        let figures = [&run["rate"], &run["latency_us"]["p50"]];
        assert!(figures.iter().all(|figure| figure.as_f64().unwrap() > 0.0), "{run}");
        assert!(run["broker_cpu"].is_f64() && run["load_cpu"].is_f64(), "{run}");
    }
    for run in [plain, wildcard] {
        let [suback, turn] = [&run["latency_us"]["p50"], &run["turn_us"]].map(Value::as_f64);
        assert!(Some(0.0) < suback && suback <= turn, "{run}");
    }
    assert_eq!(idle["connections"], 3000);
    assert!(idle["resident_bytes_after"].as_u64().unwrap() > 0);
}

#[test]
fn a_backlog_stops_at_its_size_in_bytes() {
    let broker = Mosquitto::start("");
    for (options, messages) in [("--mqtt 5", 512), ("--payload 65536", 32), ("--payload 20", 512)] {
        let args = format!("{} -s backlog --backlog 2 -d 1h {options} --json", broker.url());
        assert_eq!(bench(&args).json(0)["runs"][0]["deliveries"], messages);
    }
}

#[test]
fn a_backlog_that_the_broker_drops_does_not_count() {
    let broker = Mosquitto::start("max_inflight_messages 20\nmax_queued_messages 1");
    let args = format!("{} -s backlog --backlog 2 -d 1h --timeout 3s --json", broker.url());
    let run = &bench(&args).json(1)["runs"][0];
    // Each of the 100 sessions keeps one message at most.
    assert!(run["loss"]["gaps"].as_u64().unwrap() >= 512 - 100, "{run}");
}

#[test]
fn the_size_of_a_scenario_holds_unless_a_payload_is_given() {
    let broker = Mosquitto::start("max_packet_size 2000");
    let run = |options| bench(&format!("{} -d 100ms {options}", broker.url()));
    run("-s durable-1-1k").says(0, "no loss");
    run("-s durable-1-4k").says(1, "DOES NOT COUNT");
    run("-s durable-1-4k --payload 64").says(0, "no loss");
}

#[test]
fn several_rounds_are_summed_up_by_their_median() {
    let broker = Mosquitto::start("");
    let report = bench(&format!("{} -s ping -r 3 -d 500ms --json", broker.url())).json(0);
    let latency = |run: &Value| run["latency_us"]["p50"].as_f64().unwrap();
    let mut latencies: Vec<_> = report["runs"].as_array().unwrap().iter().map(latency).collect();
    latencies.sort_by(f64::total_cmp);
    let expected = json!([{ "scenario": "ping", "counted": 3, "median": latencies[1] }]);
    assert_eq!(report["summary"], expected);
}

#[test]
fn other_versions_and_packets_larger_than_a_read_arrive_whole() {
    let broker = Mosquitto::start("");
    for options in ["--mqtt 3.1 --payload 20", "--mqtt 5 --payload 300000 -w 2"] {
        let args = format!("{} -s durable-2,ping -d 1s {options}", broker.url());
        bench(&args).says(0, "no loss");
    }
}

#[test]
fn subscribers_can_be_sent_to_another_node() {
    let [broker, stranger] = [(); 2].map(|()| Mosquitto::start(""));
    let across = |url: String| {
        bench(&format!("{} --subscribe-at {url} -s ping -w 8 -d 500ms --timeout 3s", broker.url()))
    };
    across(proxy::start(broker.address, |_, _| Fate::Pass)).says(0, "no loss");
    across(stranger.url()).says(1, "8 gaps");
}

#[test]
fn a_gap_and_a_repeat_are_counted_and_the_run_is_not() {
    let broker = Mosquitto::start("");
    let url = proxy::start(broker.address, |kind, count| match (kind, count) {
        (PUBLISH, 1 | 2) => Fate::Drop,
        (PUBLISH, 4) => Fate::Repeat,
        _ => Fate::Pass,
    });
    let run = &bench(&format!("{url} -s ping -w 8 -d 200ms --json")).json(1)["runs"][0];
    assert_eq!(run["loss"], json!({ "gaps": 2, "repeats": 1 }));
    assert_eq!(run["counts"], false);
}

#[test]
fn a_group_is_held_to_each_message_once_in_any_order() {
    let broker = Mosquitto::start("");
    let url = proxy::start(broker.address, |kind, count| match (kind, count) {
        (PUBLISH, 1) => Fate::Drop,
        (PUBLISH, 4 | 5) => Fate::Repeat,
        _ => Fate::Pass,
    });
    let run = &bench(&format!("{url} -s group -d 500ms --timeout 3s --json")).json(1)["runs"][0];
    assert_eq!(run["loss"], json!({ "gaps": 4, "repeats": 8 }));
}

#[test]
fn messages_that_never_arrive_at_the_end_are_gaps() {
    let broker = Mosquitto::start("");
    let url = proxy::start(broker.address, |kind, _| match kind {
        PUBLISH => Fate::Drop,
        _ => Fate::Pass,
    });
    let ended = bench(&format!("{url} -s ping -w 8 -d 100ms --timeout 3s"));
    ended.says(1, "DOES NOT COUNT: 8 gaps, 0 repeats");
}

#[test]
fn unacknowledged_messages_stop_at_the_window_or_the_receive_maximum() {
    let broker = Mosquitto::start("max_inflight_messages 5");
    let url = proxy::start(broker.address, |kind, _| match kind {
        PUBACK => Fate::Drop,
        _ => Fate::Pass,
    });
    let run = |version| start(&format!("{url} -s durable-1 -d 1m --timeout 3s --mqtt {version}"));
    for (run, each) in [(run("3.1.1"), 64), (run("5"), 5)] {
        finish(run).says(1, &format!("owes 0 deliveries and {} acknowledgements", 16 * each));
    }
}

#[test]
fn a_broker_that_dies_ends_the_run() {
    let broker = Mosquitto::start("");
    let run = start(&format!("{} -s durable-1 -d 1m", broker.url()));
    wait_until("the run begins", || broker.persistent_clients().len() == 16);
    broker.signal(Signal::KILL);
    finish(run).says(1, "DOES NOT COUNT");
}

#[tokio::test]
async fn sessions_are_removed_after_a_run_and_after_an_interruption() {
    let broker = Mosquitto::start("");
    bench(&format!("{} -s durable-1 -d 1s", broker.url())).says(0, "no loss");
    let run = start(&format!("{} -s durable-1 -d 1m", broker.url()));
    wait_until("the second run begins", || broker.persistent_clients().len() == 32);
    kill_process(Pid::from_child(&run), Signal::INT).unwrap();
    finish(run).says(2, "interrupted");
    for client_id in broker.persistent_clients() {
        assert!(!broker.has_session(&client_id).await, "{client_id}");
    }
}

#[test]
fn what_cannot_run_says_why() {
    let broker = Mosquitto::start("allow_anonymous false");
    let url = broker.url();
    bench(&url).says(2, "the broker answered CONNECT with CONNACK");
    bench(&format!("{url} -s idle")).says(2, "needs --pid");
    bench(&format!("{url} --payload 19")).says(2, "--payload");
    bench("compare --keelmq ./absent").says(2, "cannot run KeelMQ at ./absent");
}

#[cfg(target_os = "linux")]
#[test]
fn a_comparison_prints_a_table_and_leaves_no_folder() {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let name = folder.path().file_name().unwrap().display();
    let ended = bench(&format!("compare -s ping -r 2 -d 500ms --dir {name}"));
    for text in ["| Scenario | Mosquitto ", "| ping ", "2/2 ping", "FlashMQ was not given"] {
        ended.says(0, text);
    }
    bench(&format!("compare --keelmq false --dir {name}")).says(2, "the broker ended");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn the_floor_carries_every_shape_and_has_its_bars_in_the_chart() {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (dir, chart) = (folder.path().display(), folder.path().join("chart.svg"));
    let options = format!("-r 1 -d 500ms --floor --dir {dir} --chart {} --json", chart.display());
    for (more, bars) in [("-s fleet,durable-2,durable-fan-out", 3), ("-s ping --tls --mqtt 5", 1)] {
        let report = bench(&format!("compare {more} {options}")).json(0);
        assert!(report["machine"]["sync_us"].as_f64().unwrap() > 0.0);
        assert!(report["machine"]["sync_mib_per_second"].as_f64().unwrap() > 0.0);
        assert!(report["runs"][0]["peak_resident_bytes"].as_u64().unwrap() > 0);
        let svg = std::fs::read_to_string(&chart).unwrap();
        let svg = roxmltree::Document::parse(&svg).unwrap();
        let count =
            |class| svg.descendants().filter(move |it| it.attribute("class") == Some(class));
        assert_eq!([count("peer").count(), count("floor").count()], [bars, bars]);
    }
}

#[test]
fn a_long_run_is_told_by_period_and_may_have_bystanders() {
    let broker = Mosquitto::start("");
    let (url, pid) = (broker.url(), broker.pid());
    let args = format!("{url} --pid {pid} -s ping -d 4s --every 2s --subscriptions 1200 --json");
    let report = bench(&args).json(0);
    let periods = report["runs"][0]["periods"].as_array().unwrap();
    assert_eq!(periods.len(), 2);
    assert!(periods.iter().all(|period| period["resident_bytes"].as_u64().unwrap() > 0));
}
