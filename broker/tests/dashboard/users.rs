//! Users, roles and bans: what each button does to real clients.

use keelmq_conformance::wire::Publish;
use serde_json::json;

use crate::MARKUP;
use crate::browser::Browser;
use crate::harness::{Broker, escape};
use crate::site::{
    Account, BANNED, NOT_AUTHORIZED, USERS, WRONG_PASSWORD, add_member, add_user, code, farewell,
    put,
};

/// A browser that shows the list of users.
async fn at_users(broker: &Broker) -> Browser {
    let mut browser = Browser::signed_in(broker).await;
    // The page looks for bans and for namesakes that may not exist.
    browser.tolerate("status of 404");
    browser.visit("Users").await;
    browser
}

async fn check(browser: &mut Browser, action: &str, topic: &str, verdict: &str) {
    browser.set("[name=action]", action).await;
    browser.fill("[name=topic]", topic).await;
    browser.click("button", "Check").await;
    browser.see("[role=status] .facts", verdict).await;
}

#[tokio::test]
async fn a_user_is_added_edited_disabled_and_deleted() {
    let broker = Broker::start(USERS).await;
    put(&broker, "roles/device", json!({"publish": ["data/%c"]})).await;
    put(&broker, "roles/reader", json!({"subscribe": ["cmd/#"], "deny": ["cmd/root"]})).await;
    let name = format!("a/{MARKUP}");
    let mut browser = at_users(&broker).await;
    browser.open_form("Add user", &[("name", &name), ("client_id", "pump")]).await;
    browser.click("dialog .check", "device").await;
    browser.submit().await;
    let user = Account { name: name.clone(), password: browser.take_secret().await };
    assert_ne!(code(&broker, user.login("other")).await, 0);
    let mut client = broker.connect(user.login("pump")).await;
    client.publish(Publish::new("data/pump", "x").qos(1)).await.unwrap();
    browser.open_form("Add user", &[("name", &name)]).await;
    browser.submit_in_vain("exists already").await;
    browser.expect_complaint("status of 409").await;

    browser.follow(&name).await;
    check(&mut browser, "publish", "data/pump", "Allowed data/pump").await;
    browser.see("[role=status] .facts", "Role device Rule data/%c").await;
    check(&mut browser, "subscribe", "cmd/root", "Denied cmd/root Why No rule grants it").await;
    browser.open_form("Edit", &[("tenant", "acme")]).await;
    browser.click("dialog .check", "device").await;
    browser.click("dialog .check", "reader").await;
    browser.set("dialog [name=client_id]", "").await;
    browser.submit().await;
    browser.see(".facts", "Roles reader Tenant acme Client id Any").await;
    browser.see("[role=status] .facts", "Role reader Rule cmd/root").await;

    let mut client = broker.connect(user.login("other")).await;
    browser.confirm("Disable").await;
    assert_eq!(farewell(&mut client).await.0, NOT_AUTHORIZED);
    browser.click("main button", "Enable").await;
    browser.see(".summary", "Enabled").await;
    let mut client = broker.connect(user.login("other")).await;
    browser.confirm("Delete").await;
    assert_eq!(farewell(&mut client).await.0, NOT_AUTHORIZED);
    browser.see("h3", "No stored users").await;

    browser.visit("Audit").await;
    browser.see("tbody tr:first-child", &format!("operator user.delete {name}")).await;
    browser.click("tbody button", "user.create").await;
    browser.see("dialog", "Token operator Address 127.0.0.1").await;
    browser.close().await;
}

#[tokio::test]
async fn a_password_is_rotated_with_an_overlap_that_can_be_ended() {
    let broker = Broker::start(USERS).await;
    let mut browser = at_users(&broker).await;
    browser.open_form("Add user", &[("name", "pump")]).await;
    browser.set("[name=way]", "own").await;
    browser.fill("[name=secret]", " my own é ").await;
    browser.click("dialog .check", "SCRAM").await;
    browser.submit().await;
    let old = Account { name: "pump".into(), password: " my own é ".into() };
    let mut client = broker.connect(old.login("old")).await;

    browser.follow("pump").await;
    browser.see(".facts", "Stored as a hash (scram)").await;
    browser.open_form("Rotate password", &[("overlap", "3")]).await;
    browser.set("[name=overlap_unit]", "86400").await;
    browser.submit().await;
    let new = Account { name: "pump".into(), password: browser.take_secret().await };
    browser.see(".facts", "Counts for another 2d 23h").await;
    assert_eq!([code(&broker, old.login("a")).await, code(&broker, new.login("b")).await], [0, 0]);

    browser.confirm("End overlap").await;
    assert_eq!(farewell(&mut client).await.0, NOT_AUTHORIZED);
    assert_eq!(code(&broker, old.login("a")).await, WRONG_PASSWORD);

    browser.open_form("Rotate password", &[]).await;
    browser.set("[name=way]", "hash").await;
    browser.fill("[name=secret]", "no hash").await;
    browser.submit_in_vain("hash").await;
    browser.expect_complaint("status of 400").await;
    assert_eq!(code(&broker, new.login("b")).await, 0);
    browser.close().await;
}

#[tokio::test]
async fn users_are_paged_and_searched() {
    let broker = Broker::start(USERS).await;
    add_member(&broker, "valve", Some("acme")).await;
    add_member(&broker, "zone", None).await;
    for number in 0..51 {
        put(&broker, &format!("users/pump-{number:02}"), json!({})).await;
    }
    let mut browser = at_users(&broker).await;
    browser.see(".toolbar", "53 users in all").await;
    browser.expect_count("tbody tr", 50).await;
    browser.click(".pager button", "Next").await;
    browser.expect_texts("tbody a", "pump-50,valve,zone").await;
    browser.fill("[aria-label=Role]", "all").await;
    browser.expect_texts("tbody a", "valve,zone").await;
    browser.fill("[aria-label=Tenant]", "acme").await;
    browser.expect_texts("tbody a", "valve").await;
    browser.reload().await;
    browser.expect_texts("tbody a", "valve").await;
    browser.fill("[aria-label='Name starts with']", "zo").await;
    browser.see("h3", "No user matches").await;
    browser.close().await;
}

#[tokio::test]
async fn a_role_is_added_edited_and_deleted_under_an_open_connection() {
    let broker = Broker::start(USERS).await;
    let mut browser = at_users(&broker).await;
    browser.open_tab("Roles").await;
    browser.open_form("Add role", &[("name", MARKUP), ("publish", "a/#/b")]).await;
    browser.submit_in_vain("a/#/b").await;
    browser.expect_complaint("status of 400").await;
    let rules = format!("data/# \n\n{MARKUP}\n");
    browser.open_form("Add role", &[("name", MARKUP), ("publish", &rules)]).await;
    browser.submit().await;
    browser.open_form("Add role", &[("name", MARKUP)]).await;
    browser.submit_in_vain("There is a role of this name already").await;

    let user = add_user(&broker, "pump", json!({"roles": [MARKUP]})).await;
    let mut client = broker.connect(user.login("pump")).await;
    let mut may_publish =
        async |topic| client.publish(Publish::new(topic, "x").qos(1)).await.is_ok();
    assert!(may_publish("data/secret").await);
    browser.follow(MARKUP).await;
    browser.open_form("Edit", &[("deny", "data/secret")]).await;
    browser.submit().await;
    browser.expect_texts(".rules li", &format!("data/#,{MARKUP},No rules,data/secret")).await;
    assert!(may_publish("data/open").await && !may_publish("data/secret").await);

    browser.click("main button", "Delete").await;
    browser.see("dialog", "Its 1 user will at once lose").await;
    browser.click("dialog footer button", "Delete").await;
    browser.see("h3", "No roles").await;
    assert!(!may_publish("data/open").await);
    browser.close().await;
}

#[tokio::test]
async fn bans_of_each_kind_are_added_and_lifted() {
    let broker = Broker::start(USERS).await;
    let user = add_member(&broker, "pump", Some("acme")).await;
    let mut client = broker.connect(user.login("c")).await;
    let mut browser = at_users(&broker).await;
    browser.follow("pump").await;
    browser.open_form("Ban", &[("seconds", "2"), ("reason", MARKUP)]).await;
    browser.submit().await;
    farewell(&mut client).await;
    assert_eq!(code(&broker, user.login("c")).await, BANNED);
    browser.see("tbody tr", &format!("User $tenant/acme/pump {MARKUP} 1h 5")).await;
    browser.confirm("Lift").await;
    browser.see(".summary", "Enabled").await;

    browser.visit("Users").await;
    browser.open_tab("Bans").await;
    let fingerprint = "ab".repeat(32);
    for (kind, value, connack) in [
        ("user", "pump", BANNED),
        ("client_id", "c", BANNED),
        ("address", "127.0.0.0/8", BANNED),
        ("token_id", MARKUP, 0),
        ("certificate", &fingerprint, 0),
    ] {
        browser.open_form("Add ban", &[("value", value)]).await;
        browser.set("[name=kind]", kind).await;
        browser.submit().await;
        browser.see("tbody tr", &format!("{value} For good")).await;
        broker.call("GET", &format!("bans/{kind}/{}", escape(value))).await;
        assert_eq!(code(&broker, user.login("c")).await, connack, "{kind}");
        browser.confirm("Lift").await;
        browser.see("h3", "Nobody is banned").await;
    }

    browser.open_form("Add ban", &[("value", "pump"), ("tenant", "other")]).await;
    browser.submit().await;
    browser.click("tbody button", "$tenant/other/pump").await;
    browser.see("dialog", "User $tenant/other/pump Time left For good").await;
    assert_eq!(code(&broker, user.login("c")).await, 0);
    browser.close().await;
}
