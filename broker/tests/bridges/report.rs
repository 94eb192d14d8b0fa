//! Reads what the admin API and the command say of bridges.

use serde_json::Value;

use crate::harness::{Broker, eventually};

pub(crate) trait Report {
    /// Waits until the bridge called `name` is listed, and is as `wanted`.
    async fn bridge_where(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value;
    /// Waits until `hub` has exactly this many, and returns them.
    async fn dead_letters(&self, count: usize) -> Vec<Value>;
    /// What `keelmq bridges ARGS` prints. It must succeed.
    async fn bridges(&self, args: &[&str]) -> String;
    async fn metrics(&self) -> String;
}

impl Report for Broker {
    async fn bridge_where(&self, name: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("another state of {name}"), async || {
            let answer = self.call("GET", "bridges").await;
            let found = answer["bridges"].as_array().unwrap().iter().find(|it| it["name"] == name);
            found.filter(|it| wanted(it)).cloned().ok_or(answer.clone())
        })
        .await
    }

    async fn dead_letters(&self, count: usize) -> Vec<Value> {
        self.bridge_where("hub", |it| it["dead_letters"] == count).await;
        let letters = self.all_pages("bridges/hub/dead-letters?limit=30", "messages").await;
        assert_eq!(letters.len(), count);
        letters
    }

    async fn bridges(&self, args: &[&str]) -> String {
        let output = self.setup.keelmq(&[&["bridges"], args].concat()).await;
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    async fn metrics(&self) -> String {
        self.http_get("/metrics", Some(&format!("Bearer {}", self.token()))).await.1
    }
}

/// One text field of each letter.
pub fn column<'a>(letters: &'a [Value], field: &str) -> Vec<&'a str> {
    letters.iter().map(|letter| letter[field].as_str().unwrap()).collect()
}
