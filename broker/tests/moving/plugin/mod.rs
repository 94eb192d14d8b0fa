//! The dynamic-security plugin: its users move in, and nobody gains a right.

mod conversion;
mod random;

use std::fs;
use std::path::PathBuf;

use keelmq_conformance::wire::{Connect, Version};
use serde_json::json;

use crate::harness::{Stop, command, expect_numbers, message, messages, persistent};
use crate::source::{NOT_AUTHORIZED, Source, import, is_admitted};

const FILE: &str = "dynamic-security.json";

/// The lines that load the installed plugin, with `FILE` in Mosquitto's folder.
fn plugin_lines() -> String {
    let folders = fs::read_dir("/usr/lib").unwrap().map(|entry| entry.unwrap().path());
    let mut files = folders.chain([PathBuf::from("/usr/lib")]);
    let file = files.find_map(|it| it.join("mosquitto_dynamic_security.so").canonicalize().ok());
    let file = file.expect("Mosquitto's dynamic-security plugin is not installed");
    format!("persistence true\nplugin {}\nplugin_opt_config_file {FILE}", file.display())
}

/// A site that is set up with `mosquitto_ctrl`. Each user has its name as its password.
async fn site() -> Source {
    let mut source = Source::prepare(&format!("allow_anonymous true\n{}", plugin_lines()));
    let mut init = command("mosquitto_ctrl");
    init.args(["dynsec", "init"]).arg(source.path(FILE)).args(["admin", "admin"]);
    assert!(init.output().unwrap().status.success());
    source.run("mosquitto").await;
    let steps = [
        "createRole device",
        "addRoleACL device subscribePattern cmd/# allow",
        "addRoleACL device publishClientReceive cmd/secret deny",
        "createRole backend",
        "addRoleACL backend publishClientSend cmd/# allow",
        "createGroup fleet",
        "addGroupRole fleet device",
        "createClient pump -p pump -c pump-1",
        "addGroupClient fleet pump",
        "createClient app -p app",
        "addClientRole app backend",
        "createClient gone -p gone",
        "disableClient gone",
    ];
    for step in steps {
        let (mut ctrl, port) = (command("mosquitto_ctrl"), source.address.port().to_string());
        ctrl.args(["-h", "127.0.0.1", "-p", &port, "-u", "admin", "-P", "admin", "dynsec"]);
        assert!(ctrl.args(step.split(' ')).output().unwrap().status.success(), "{step}");
    }
    source
}

fn as_user(user: &str, id: &str) -> Connect {
    persistent(Version::V5, id).login(user, user)
}

#[tokio::test]
async fn the_users_of_the_plugin_resume_their_sessions_with_their_roles() {
    let mut source = site().await;
    source.subscribe_and_leave(as_user("pump", "pump-1"), "cmd/#", 1).await;
    let mut app = source.connect(as_user("app", "app")).await;
    app.publish_all(messages("cmd/go", 1, 0..3)).await.unwrap();
    let (data, users) = (source.stop().await, source.path(FILE).display().to_string());

    let (setup, notes) = source.imported_config();
    assert!(notes.contains(&format!("`--users {users}`")), "{notes}");
    assert!(notes.contains("anonymous clients are refused"), "{notes}");
    let said = import(&setup, &data, &["--users", &users]).await.unwrap();
    assert_eq!(["users", "roles", "queued"].map(|name| said.count(name)), [4, 3, 3]);
    assert!(said.warnings.iter().any(|it| it.contains("\"$CONTROL/dynamic-security/#\" is left")));

    let mut broker = setup.start().await;
    broker.restart(Stop::Kill).await;
    let mut app = broker.connect(as_user("app", "app")).await;
    app.publish_all([message("cmd/secret", 1, 9), message("cmd/go", 1, 3)]).await.unwrap();
    assert_eq!(app.try_publish(message("other", 1, 0)).await.unwrap(), NOT_AUTHORIZED);
    assert_eq!(broker.session("pump-1").await.unwrap().queued, 4, "its roles guard its queue");
    let strangers = [
        Connect::new(Version::V5, "anonymous"),
        as_user("gone", "gone"),
        as_user("pump", "another-id"),
        as_user("app", "pump-1"),
        as_user("pump", "pump-1").login("pump", "wrong"),
    ];
    for connect in strangers {
        assert!(!is_admitted(&broker, connect.clone()).await, "{connect:?}");
    }
    expect_numbers(&mut broker.connect(as_user("pump", "pump-1")).await, 0..4).await;
}

#[tokio::test]
async fn nobody_logs_in_until_the_users_are_loaded() {
    let mut source = site().await;
    source.subscribe_and_leave(as_user("pump", "pump-1"), "cmd/#", 1).await;
    source.connect(as_user("app", "app")).await.publish(message("cmd/go", 1, 0)).await.unwrap();
    let (data, users) = (source.stop().await, source.path(FILE).display().to_string());
    let (setup, notes) = source.imported_config();
    assert!(notes.contains(&format!("`keelmq users import {users}`")), "{notes}");
    let said = import(&setup, &data, &[]).await.unwrap();
    assert!(said.warnings[0].contains("keelmq users import"), "{said:?}");

    let broker = setup.start().await;
    assert!(!is_admitted(&broker, Connect::new(Version::V5, "anonymous")).await);
    assert!(!is_admitted(&broker, as_user("pump", "pump-1")).await);
    let output = broker.setup.keelmq(&["users", "import", &users]).await;
    assert!(output.status.success(), "{output:?}");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(said.contains("$CONTROL/dynamic-security/#"), "{said}");
    expect_numbers(&mut broker.connect(as_user("pump", "pump-1")).await, 0..1).await;
}

#[tokio::test]
async fn a_bad_file_of_users_leaves_no_data_folder() {
    let mut source = Source::start("persistence true").await;
    let (data, (setup, _)) = (source.stop().await, source.imported_config());
    let file = json!({"clients": [{"username": "ann"}, {"username": "bob", "disabled": "yes"}]});
    let users = setup.write(FILE, file.to_string());
    let said = import(&setup, &data, &["--users", users.to_str().unwrap()]).await.unwrap_err();
    assert!(said.contains("dynamic-security.json: clients[1] \"bob\": "), "{said}");
}
