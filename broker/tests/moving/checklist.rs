//! Follows `docs/mosquitto.md`, from a live Mosquitto to a serving KeelMQ on the same port.

use std::fs;
use std::path::Path;

use crate::harness::{Broker, Setup, command};
use crate::scene;
use crate::source::{Source, write_passwords};

const PAGE: &str = include_str!("../../../docs/mosquitto.md");

#[tokio::test]
async fn the_checklist_leads_to_a_broker_on_which_every_client_resumes() {
    let mut source = Source::prepare("");
    write_passwords(&source.path("passwd"));
    let more = format!(
        "persistence true\npassword_file {}\n{}\n",
        source.path("passwd").display(),
        scene::CONFIG
    );
    let config = fs::read_to_string(source.path("mosquitto.conf")).unwrap() + &more;
    fs::write(source.path("mosquitto.conf"), config).unwrap();
    source.run("mosquitto").await;
    let _online = scene::play(&source).await;

    let (mut broker, mut outputs) = (Broker::stopped(Setup::new("")), String::new());
    let blocks = PAGE.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    for line in blocks.flat_map(str::lines).map(str::trim).filter(|line| !line.is_empty()) {
        match line {
            "sudo systemctl stop mosquitto" => {
                source.stop().await;
                scene::outlast_the_brief().await;
            }
            "keelmq run -c keelmq.toml" => broker.resume().await,
            _ => outputs += &run(line, &source, &mut broker.setup),
        }
    }
    assert!(outputs.contains("Imported to"), "{outputs}");
    assert_eq!(broker.setup.address(0), source.address);
    assert_eq!(broker.setup.data_dir(), source.path("keelmq"));
    scene::check(&broker).await;
}

/// Returns what the command has printed.
fn run(line: &str, source: &Source, setup: &mut Setup) -> String {
    let folder = source.path("").display().to_string();
    let line = line.replace("/etc/mosquitto/", &folder).replace("/var/lib/mosquitto/", &folder);
    let programs = Path::new(env!("CARGO_BIN_EXE_keelmq")).parent().unwrap().display();
    let mut shell = command("sh");
    shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
    let output = shell.args(["-c", &line]).current_dir(setup.path("")).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    // This gives the admin API a free port.
    setup.configure(&fs::read_to_string(setup.path("keelmq.toml")).unwrap());
    String::from_utf8(output.stdout).unwrap()
}
