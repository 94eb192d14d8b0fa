//! The durability suite must find what Mosquitto loses, and blame it for nothing else.

use std::num::NonZeroU32;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use clap::Parser;
use keelmq_conformance::client::Client;
use keelmq_conformance::durability::{self, Error, Options, cli};
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::mosquitto::{Mosquitto, wait_until};
use crate::proxy::{self, Fate, PUBCOMP, PUBLISH};

const PERSISTENCE: &str = "persistence true";

fn options(rounds: usize) -> Options {
    let (interval, rate) = (Duration::from_millis(150), NonZeroU32::new(1000));
    Options { rounds, interval, rate, seed: Some(1), ..Options::default() }
}

#[tokio::test]
async fn without_faults_nothing_is_found_and_nothing_is_left_behind() {
    let broker = Mosquitto::start(PERSISTENCE);
    let target = broker.url().parse().unwrap();
    let targets = std::slice::from_ref(&target);
    let report = durability::run(targets, &options(2), async |_| Ok(())).await.unwrap();
    let verdict = &report.verdict;
    assert!(
        verdict.passed() && verdict.acknowledged > 0 && verdict.retained_topics > 0,
        "{report}"
    );
    assert_eq!(verdict.delivered, 4 * verdict.published, "{report}");

    let client_ids = broker.persistent_clients();
    assert_eq!(client_ids.len(), 8);
    for client_id in client_ids {
        assert!(!broker.has_session(&client_id).await, "{client_id}");
    }
    let mut client = Client::connect(&target, Connect::new(Version::V5, "after")).await.unwrap();
    client.subscribe("#", 0).await.unwrap();
    client.publish(Publish::new("first", "")).await.unwrap();
    assert_eq!(client.receive().await.unwrap().topic, "first");
}

#[test]
fn kill_9_loses_what_mosquitto_had_acknowledged() {
    let mut broker = Mosquitto::start(PERSISTENCE);
    let options = Options { patience: Duration::from_secs(1), ..options(2) };
    let report = durability::run_blocking(&[broker.url().parse().unwrap()], &options, |_| {
        broker.restart_after(Signal::KILL);
        Ok(())
    });
    let verdict = report.unwrap().verdict;
    assert!(verdict.lost.count > 0 && verdict.lost_retained.count > 0, "{verdict}");
    assert!(verdict.lost_sessions.count >= 8, "{verdict}");
    assert_eq!(verdict.duplicated.count + verdict.corrupt.count, 0, "{verdict}");
}

#[test]
fn handshakes_resume_exactly_once_after_a_cut_at_any_step() {
    /// For each packet type, how many more connections to cut in place of such a packet.
    static CUTS: [AtomicUsize; 16] = [const { AtomicUsize::new(0) }; 16];
    let cut = |kind, count| {
        let cuts = &CUTS[usize::from(kind)];
        let spend = || cuts.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        if count % 5 == 4 && spend() { Fate::Cut } else { Fate::Pass }
    };
    let fault = |_| {
        let steps = &CUTS[usize::from(PUBLISH)..=usize::from(PUBCOMP)];
        steps.iter().for_each(|cuts| cuts.store(2, Relaxed));
        wait_until("each step is cut", || steps.iter().all(|cuts| cuts.load(Relaxed) == 0));
        Ok(())
    };
    for mqtt in [Version::V311, Version::V5] {
        let broker = Mosquitto::start("");
        let targets = [(); 2].map(|()| proxy::start(broker.address, cut).parse().unwrap());
        let report = durability::run_blocking(&targets, &Options { mqtt, ..options(3) }, fault);
        let report = report.unwrap();
        assert!(report.verdict.passed(), "{mqtt:?}: {report}");
        assert!(report.broken_connections >= 3 * 5 * 2, "{mqtt:?}: {report}");
    }
}

#[test]
fn a_broker_that_stays_dead_is_an_error() {
    let broker = Mosquitto::start("");
    let options = Options { recovery: Duration::from_secs(2), ..options(2) };
    let result = durability::run_blocking(&[broker.url().parse().unwrap()], &options, |_| {
        broker.signal(Signal::KILL);
        Ok(())
    });
    assert!(matches!(result, Err(Error::NoRecovery { faults: 1, .. })), "{result:?}");
}

#[test]
fn a_fault_that_fails_ends_the_run_with_its_cause() {
    let broker = Mosquitto::start("");
    let targets = [broker.url().parse().unwrap()];
    let error = durability::run_blocking(&targets, &options(2), |_| Err("no such node".into()));
    assert_eq!(error.unwrap_err().to_string(), "fault 1 could not be injected: no such node");
}

async fn command_line(url: &str, kill: &str, restart: &str) -> ExitCode {
    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        args: cli::Args,
    }
    let fixed = "durability --rounds 1 --interval 100ms --rate 1000 --patience 3s".split(' ');
    cli::run(Cli::parse_from(fixed.chain([url, "--kill", kill, "--restart", restart])).args).await
}

#[tokio::test]
async fn the_exit_status_tells_a_pass_from_a_loss_and_from_a_failed_command() {
    let mut broker = Mosquitto::start(PERSISTENCE);
    let url = broker.url();
    assert_eq!(command_line(&url, "true", "true").await, ExitCode::SUCCESS);
    assert_eq!(command_line(&url, "true", "false").await, ExitCode::from(2));

    // The command only asks for the restart, so that the test owns the new process too.
    let folder = TempDir::new().unwrap();
    let kill = format!("kill -9 {}", broker.pid());
    let restart = format!("touch '{}'/$ROUND", folder.path().display());
    let supervisor = thread::spawn(move || {
        wait_until("a restart is asked for", || folder.path().join("1").exists());
        broker.restart_after(Signal::KILL);
        broker
    });
    assert_eq!(command_line(&url, &kill, &restart).await, ExitCode::from(1));
    supervisor.join().unwrap();
}
