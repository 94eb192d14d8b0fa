//! What a person does with a page. Each step waits for its element to be shown.

use serde_json::{Value, json};

use crate::devtools::DevTools;
use crate::harness::{Broker, eventually};

/// The first visible element of a selector whose words, with single spaces, include a text.
const FIND: &str = r"(selector, text) => {
    const words = (it) => (it.innerText ?? '').replace(/\s+/g, ' ').trim();
    const all = [...document.querySelectorAll(selector)].filter((it) => it.checkVisibility());
    const found = all.find((it) => words(it) === text) ?? all.find((it) => words(it).includes(text));
    if (!found) throw words(document.body);
    return found;
}";

pub struct Browser {
    tools: DevTools,
    tolerated: Vec<&'static str>,
}

impl Browser {
    pub async fn open(broker: &Broker) -> Self {
        let mut tools = DevTools::start().await;
        let url = format!("http://{}/", broker.setup.admin_address());
        tools.call("Page.navigate", json!({"url": url})).await;
        Self { tools, tolerated: vec![] }
    }

    pub async fn signed_in(broker: &Broker) -> Self {
        let mut browser = Self::open(broker).await;
        browser.sign_in(&broker.token()).await;
        browser
    }

    pub async fn sign_in(&mut self, token: &str) {
        self.fill("#token", token).await;
        self.click("button", "Sign in").await;
    }

    /// Follows a link of the sidebar.
    pub async fn visit(&mut self, label: &str) {
        self.click(".sidebar a", label).await;
        self.see("h1", label).await;
    }

    pub async fn see(&mut self, selector: &str, text: &str) {
        self.act_on(selector, text, "").await;
    }

    pub async fn click(&mut self, selector: &str, text: &str) {
        self.act_on(selector, text, "it.click()").await;
    }

    /// Presses a button, and then its namesake in the question that follows.
    pub async fn confirm(&mut self, label: &str) {
        self.click("main button", label).await;
        self.click("dialog footer button", label).await;
    }

    pub async fn fill(&mut self, selector: &str, text: &str) {
        self.act_on(selector, "", "it.focus(); it.select()").await;
        self.tools.call("Input.insertText", json!({"text": text})).await;
    }

    /// Waits for a JavaScript expression to have a value.
    pub async fn expect(&mut self, expression: &str, wanted: impl Into<Value>) {
        let wanted = wanted.into();
        eventually(&format!("{expression} to be {wanted}"), async || {
            let found = self.evaluate(expression).await;
            if found.as_ref() == Ok(&wanted) { Ok(()) } else { Err(found) }
        })
        .await;
    }

    pub async fn evaluate(&mut self, expression: &str) -> Result<Value, Value> {
        let params = json!({"expression": expression, "returnByValue": true});
        let mut outcome = self.tools.try_call("Runtime.evaluate", params).await?;
        match outcome.get_mut("exceptionDetails") {
            Some(details) => Err(details["exception"].take()),
            None => Ok(outcome["result"]["value"].take()),
        }
    }

    pub async fn reload(&mut self) {
        self.evaluate("window.isOld = true; location.reload()").await.unwrap();
        self.expect("'isOld' in window", false).await;
    }

    /// Lets the console show complaints with these words.
    pub fn tolerate(&mut self, words: &'static str) {
        self.tolerated.push(words);
    }

    /// Waits for a new complaint with these words, and tolerates more.
    pub async fn expect_complaint(&mut self, words: &'static str) {
        self.tolerate(words);
        eventually(&format!("the console to show {words:?}"), async || {
            _ = self.evaluate("0").await;
            let all = &mut self.tools.complaints;
            let count = all.extract_if(.., |it| it.contains(words)).count();
            if count > 0 { Ok(()) } else { Err(all.clone()) }
        })
        .await;
    }

    /// Fails if the console has shown anything else.
    pub async fn close(mut self) {
        self.evaluate("0").await.unwrap();
        let mut complaints = std::mem::take(&mut self.tools.complaints);
        complaints.retain(|it| !self.tolerated.iter().any(|words| it.contains(words)));
        self.tools.close().await;
        assert!(complaints.is_empty(), "the console shows {complaints:#?}");
    }

    async fn act_on(&mut self, selector: &str, text: &str, act: &str) {
        let script = format!("{{ const it = ({FIND})(...{}); {act}; 0 }}", json!([selector, text]));
        eventually(&format!("{selector} with {text:?}"), async || {
            self.evaluate(&script).await.map_err(|page| (page, self.tools.complaints.clone()))
        })
        .await;
    }
}
