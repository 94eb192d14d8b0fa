//! `keelmq-conformance overload` at a tiny scale. This judges loss and the report, never a speed.

#![cfg(target_os = "linux")]

use clap::Parser;
use keelmq_conformance::overload;

#[derive(Parser)]
struct Overload {
    #[command(flatten)]
    args: overload::Args,
}

#[tokio::test]
async fn nothing_is_lost_beside_every_misbehaviour() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let paths =
        ["--keelmq", env!("CARGO_BIN_EXE_keelmq"), "--dir", folder.path().to_str().unwrap()];
    // On a busy machine, even a well-behaved client may be slow to send its CONNECT.
    let args = "overload --scale 0.001 --duration 2s --recovery 1s --patience 5m \
                --set limits.connect_timeout='5m'";
    let args = Overload::parse_from(args.split(' ').chain(paths)).args;
    let report = overload::run(&args).await.unwrap();
    assert!(report.passed(), "{report}");

    let traffic = report.traffic.as_ref().unwrap();
    assert!(traffic.acknowledged >= 3, "{report}");
    assert_eq!((traffic.lost.count, traffic.delivered), (0, 4 * traffic.acknowledged), "{report}");

    let phases = Vec::from_iter(report.phases.iter().map(|each| each.phase.to_string()));
    assert_eq!(phases, ["quiet", "setup", "overload", "recovery"]);
    assert!(report.phases.iter().all(|each| each.nodes[0].peak_resident_bytes > 0), "{report}");
    assert!(report.nodes[0].peak_resident_bytes > 0 && report.nodes[0].log_bytes > 0, "{report}");
    let text = report.to_string();
    for row in ["QoS 1 round trip", "uploads", "abandoned", "fleet", "RSS high-water mark"] {
        assert!(text.contains(row), "{text}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
