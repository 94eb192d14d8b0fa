//! `keelmq-bench compare --cluster`. This judges whether its runs count, and never a speed.

#![cfg(target_os = "linux")]

use clap::Parser;
use keelmq_conformance::bench::compare;

#[derive(Parser)]
struct Bench {
    #[command(flatten)]
    args: compare::Args,
}

#[tokio::test]
async fn the_benchmark_forms_its_clusters_and_leaves_no_folder() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths =
        ["--keelmq", env!("CARGO_BIN_EXE_keelmq"), "--dir", folder.path().to_str().unwrap()];
    let args = "bench --cluster -s ping -r 1 -d 1s".split(' ').chain(paths);
    assert!(compare::run(Bench::parse_from(args).args).await.unwrap());
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn a_group_and_a_replay_run_without_loss_in_a_tenant_too() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths =
        ["--keelmq", env!("CARGO_BIN_EXE_keelmq"), "--dir", folder.path().to_str().unwrap()];
    let args = "bench --no-mosquitto --tenant -s group,replay -r 1 -d 1s".split(' ').chain(paths);
    assert!(compare::run(Bench::parse_from(args).args).await.unwrap());
}
