//! Puts all of a benchmark's clients into one tenant of a KeelMQ, as a stored user with a role.

use std::process::Stdio;

use serde::Deserialize;
use tokio::process::Command;

use super::broker::{Broker, Running};
use crate::bench::Error;

const NAME: &str = "bench";

/// What the config needs for that.
pub const USERS: &str = "auth.users = true\n";

/// The last key of a `[[streams]]` section.
pub const OF_STREAM: &str = "tenant = 'bench'\n";

#[derive(Deserialize)]
struct User {
    generated_password: String,
}

/// Makes the user, and has the node's target log in as that.
pub async fn enrol(broker: &Broker, node: &mut Running) -> Result<(), Error> {
    let role = ["roles", "set", NAME, "--publish", "#", "--subscribe", "#"];
    let user = ["users", "add", NAME, "--tenant", NAME, "--role", NAME];
    let mut answer = Vec::new();
    for words in [role, user] {
        let mut command = Command::new(&broker.program);
        command.args(words).args(["--json", "-c"]).arg(&node.config).stdin(Stdio::null());
        let output = command.output().await.map_err(Error::setup)?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr);
            return Err(Error::Setup(format!("`keelmq {}` has failed: {cause}", words.join(" "))));
        }
        answer = output.stdout;
    }
    let User { generated_password } = serde_json::from_slice(&answer).map_err(Error::setup)?;
    (node.target.username, node.target.password) =
        (Some(NAME.into()), Some(generated_password.into()));
    Ok(())
}
