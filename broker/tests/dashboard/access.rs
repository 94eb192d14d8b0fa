//! Tokens, the content security policy, and a broker that goes away.

use std::fs;

use keelmq_conformance::wire::Publish;

use crate::browser::Browser;
use crate::harness::{Broker, Stop};
use crate::{MARKUP, queues_config, stuck_worker};

const BUTTONS: &str =
    "[...document.querySelectorAll('main button:not(.link)')].map((it) => it.innerText).join()";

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
    browser.expect(BUTTONS, "").await;
    browser.click("tbody a", "worker").await;
    browser.see(".summary", "Online").await;
    browser.expect(BUTTONS, "").await;
    browser.visit("Nodes").await;
    browser.see("h3", "This node runs alone").await;
    browser.expect(BUTTONS, "").await;
    browser.visit("Live tail").await;
    browser.expect(BUTTONS, "Start").await;

    browser.reload().await;
    browser.see("h1", "Live tail").await;
    browser.click("[aria-label='Sign out']", "").await;
    browser.reload().await;
    browser.see("h1", "Sign in").await;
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
