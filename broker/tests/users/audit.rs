use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Broker, Setup, Stop, eventually};
use crate::site::*;

async fn actions(broker: &Broker) -> Vec<String> {
    let describe = |it: &Value| {
        format!("{} {}", it["action"].as_str().unwrap(), it["target"].as_str().unwrap())
    };
    broker.all_pages("audit?limit=4", "entries").await.iter().rev().map(describe).collect()
}

#[tokio::test]
async fn every_change_is_recorded_with_who_and_when_and_no_secret() {
    let mut broker =
        Broker::start(&format!("{USERS}auth.allow_anonymous = true\nnode.name = 'n'")).await;
    put(&broker, "roles/r", json!({"publish": ["a"]})).await;
    put(&broker, "users/ann", json!({"password": "hunter2", "roles": ["r"]})).await;
    let (pump, token) =
        (add_user(&broker, "pump", json!({})).await, make_token(&broker, "acme").await);
    let made =
        request_as(&broker, &token, "PUT", "users/x@acme", Some(json!({"password": "hunter3"})))
            .await;
    assert_eq!(made.0, 200);
    put(&broker, "bans/user/eve", json!({"reason": "stolen"})).await;
    assert_eq!(broker.request("DELETE", "users/nobody", None).await.0, 404);
    broker.call("DELETE", "users/ann").await;
    broker.connect(Connect::new(Version::V5, "a b").persistent(60)).await;
    broker.call("DELETE", "sessions/a%20b").await;
    let until = async |broker: &Broker, count| {
        eventually("an entry", async || {
            Some(actions(broker).await).filter(|it| it.len() == count).ok_or(())
        })
        .await
    };
    until(&broker, 8).await;
    broker.signal(Signal::HUP);
    until(&broker, 9).await;
    broker.restart(Stop::Kill).await;

    let expected = [
        "role.create r",
        "user.create ann",
        "user.create pump",
        "tenant.create acme",
        "user.create x@acme",
        "ban.create user/eve",
        "user.delete ann",
        "sessions.delete sessions/a b",
        "config.reload n",
    ];
    assert_eq!(actions(&broker).await, expected);
    let trail = broker.call("GET", "audit").await;
    let entry = &trail["entries"][4];
    assert_eq!(
        [&entry["who"], &entry["address"], &entry["node"]],
        ["tenant acme", "127.0.0.1", "n"]
    );
    let time = humantime::parse_rfc3339(entry["time"].as_str().unwrap()).unwrap();
    assert!(time.elapsed().unwrap().as_secs() < 3600);
    let log = String::from_iter(broker.log().into_iter().map(|line| line.text));
    for secret in ["hunter", "$argon2", "$6$", &pump.password, &token, &broker.token()] {
        assert!(!trail.to_string().contains(secret) && !log.contains(secret), "{secret}");
    }

    let own = request_as(&broker, &token, "GET", "audit", None).await.1["entries"].clone();
    assert_eq!((own.as_array().unwrap().len(), &own[1]["address"]), (2, &Value::Null));
}

#[tokio::test]
async fn a_backup_has_the_users_roles_bans_tenants_and_the_trail() {
    let broker = Broker::start(USERS).await;
    let pump = add_member(&broker, "pump", Some("acme")).await;
    put(&broker, "tenants/acme", json!({"max_connections": 1})).await;
    put(&broker, "bans/client_id/stolen", json!({})).await;
    let (folder, setup) = (broker.setup.path("backup"), Setup::new(USERS));
    for (setup, command) in [(&broker.setup, "backup"), (&setup, "restore")] {
        let output = setup.keelmq(&[command, folder.to_str().unwrap()]).await;
        assert!(output.status.success(), "{output:?}");
    }
    let restored = setup.start().await;
    assert_eq!(code(&restored, pump.login("stolen")).await, BANNED);
    let mut client = restored.connect(pump.login("p")).await;
    publish(&mut client, &["t"]).await;
    assert_eq!(code(&restored, pump.login("q")).await, QUOTA_EXCEEDED);
    assert_eq!(actions(&restored).await[..4], actions(&broker).await[..4]);
}
