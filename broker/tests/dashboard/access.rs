//! Tokens, the content security policy, and a broker that goes away.

use std::fs;

use keelmq_conformance::wire::Publish;
use serde_json::json;

use crate::browser::Browser;
use crate::harness::{Broker, Stop};
use crate::site::{add_member, make_token, put};
use crate::{MARKUP, queues_config, stuck_worker};

const BUTTONS: &str = "main button:not(.link)";

#[tokio::test]
async fn the_read_only_token_looks_and_has_nothing_to_press() {
    let broker = Broker::start(&queues_config()).await;
    let _worker = stuck_worker(&broker).await;
    let mut browser = Browser::open(&broker).await;
    browser.sign_in("a guess").await;
    browser.see(".notice", "not a token of this node").await;
    browser.expect_complaint("status of 401").await;

    let token = fs::read_to_string(broker.setup.data_dir().join("read-only.token")).unwrap();
    browser.sign_in(token.trim()).await;
    browser.see(".health", "Read-only").await;
    browser.visit("Queues").await;
    browser.click("tbody a", MARKUP).await;
    browser.see("tr", "poison").await;
    browser.expect_texts(BUTTONS, "").await;
    browser.click("tbody a", "worker").await;
    browser.see(".summary", "Online").await;
    browser.expect_texts(BUTTONS, "").await;
    browser.visit("Nodes").await;
    browser.see("h3", "This node runs alone").await;
    browser.expect_texts(BUTTONS, "").await;
    browser.visit("Live tail").await;
    browser.expect_texts(BUTTONS, "Start").await;

    browser.reload().await;
    browser.see("h1", "Live tail").await;
    browser.click("[aria-label='Sign out']", "").await;
    browser.reload().await;
    browser.see("h1", "Sign in").await;
    browser.close().await;
}

#[tokio::test]
async fn the_read_only_token_sees_users_and_tenants_and_can_only_check_a_right() {
    let broker = Broker::start("").await;
    add_member(&broker, "pump", Some("acme")).await;
    put(&broker, "users/pump", json!({"roles": ["all"], "password": "b", "overlap_seconds": 9000}))
        .await;
    put(&broker, "bans/user/pump", json!({})).await;
    make_token(&broker, "acme").await;
    let mut browser = Browser::open(&broker).await;
    let token = fs::read_to_string(broker.setup.data_dir().join("read-only.token")).unwrap();
    browser.sign_in(token.trim()).await;
    // A user's page asks for bans that may not exist.
    browser.tolerate("status of 404");

    browser.visit("Users").await;
    browser.see(".notice", "Stored users cannot log in").await;
    browser.expect_texts(".tabs a", "Users,Roles,Bans").await;
    for (tab, row) in [("Bans", "User pump For good"), ("Roles", "all #"), ("Users", "pump all")] {
        browser.open_tab(tab).await;
        browser.see("tbody tr", row).await;
        browser.expect_texts(BUTTONS, "").await;
    }
    browser.follow("pump").await;
    browser.see(".summary", "Banned").await;
    browser.see(".facts", "Old password Counts for another 2h").await;
    browser.expect_texts(BUTTONS, "Check").await;
    browser.fill("[name=topic]", "a").await;
    browser.click("button", "Check").await;
    browser.see(".facts", "Denied a Why The user is banned").await;
    browser.follow("all").await;
    browser.see(".rules", "$SYS/#").await;
    browser.expect_texts(BUTTONS, "").await;

    browser.visit("Tenants").await;
    browser.see("tbody tr", "acme token").await;
    browser.expect_texts(BUTTONS, "").await;
    browser.follow("acme").await;
    browser.see("h2", "Admin token In force").await;
    browser.expect_texts(BUTTONS, "").await;
    browser.visit("Audit").await;
    browser.see("tbody tr", "operator ban.create user/pump").await;
    browser.close().await;
}

#[tokio::test]
async fn the_page_can_make_no_markup_and_load_nothing_foreign() {
    let (broker, other) = tokio::join!(Broker::start(""), Broker::start(""));
    let mut browser = Browser::signed_in(&broker).await;
    browser.see("h1", "Overview").await;
    browser.evaluate("document.body.innerHTML = '<b>bold</b>'").await.unwrap_err();
    browser.expect_complaint("TrustedHTML").await;
    let url = format!("http://{}/dashboard/logo.svg", other.setup.admin_address());
    for script in [format!("new Image().src = '{url}'"), format!("fetch('{url}').catch(() => 0)")] {
        browser.evaluate(&script).await.unwrap();
        browser.expect_complaint("Content Security Policy").await;
    }

    let scheme = "getComputedStyle(document.documentElement).colorScheme";
    browser.click("[aria-label='Dark theme']", "").await;
    browser.expect(scheme, "dark").await;
    browser.reload().await;
    browser.expect(scheme, "dark").await;
    browser.close().await;
}

#[tokio::test]
async fn an_outage_is_shown_and_the_page_recovers() {
    let mut broker = Broker::start("").await;
    let mut browser = Browser::signed_in(&broker).await;
    browser.visit("Live tail").await;
    browser.click("button", "Start").await;
    browser.see(".feed", "Live").await;

    broker.stop(Stop::Kill).await;
    browser.see(".health", "Disconnected").await;
    browser.see("tbody", "The tail was cut off here").await;
    broker.resume().await;
    browser.see(".health", "Healthy").await;
    browser.see(".feed", "Live").await;
    broker.publish([Publish::new("a", "again")]).await;
    browser.see("tbody", "a again").await;
    browser.expect_complaint("net::ERR_").await;
    browser.tolerate("status of 503");
    browser.close().await;
}
