//! A Chromium with one page, and the DevTools protocol over a pair of pipes.

use std::fs::{self, File};
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::harness::{PATIENCE, command};

const PROGRAMS: [&str; 4] =
    ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"];

const FLAGS: [&str; 8] = [
    "--headless",
    "--remote-debugging-pipe",
    "--window-size=1400,900",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    // It cannot be set up for root or in most containers, and only our own page is loaded.
    "--no-sandbox",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct DevTools {
    /// Exceptions, and all that the console shows: failed requests and CSP violations included.
    pub complaints: Vec<String>,
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    session: Option<Value>,
    last_id: u64,
    folder: TempDir,
}

impl DevTools {
    pub async fn start() -> Self {
        let paths = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
        let is_installed = |name: &&str| paths.iter().any(|path| path.join(name).exists());
        let program = PROGRAMS.into_iter().find(is_installed).expect("./x test installs Chromium");
        let folder = tempfile::tempdir().unwrap();
        // It reads from descriptor 3, writes to 4, and exits when they are closed.
        let mut process = Command::from(command("sh"))
            .args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >&2"#, "sh", program])
            .args(FLAGS)
            .arg(format!("--user-data-dir={}", folder.path().display()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        let (input, output) = (process.stdin.take().unwrap(), process.stdout.take().unwrap());
        let output = BufReader::new(output);
        let mut tools =
            Self { complaints: vec![], process, input, output, session: None, last_id: 0, folder };

        let mut page = tools.call("Target.createTarget", json!({"url": "about:blank"})).await;
        page["flatten"] = true.into();
        tools.session = Some(tools.call("Target.attachToTarget", page).await["sessionId"].take());
        tools.call("Runtime.enable", json!({})).await;
        tools.call("Log.enable", json!({})).await;
        tools
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        self.try_call(method, params).await.unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    pub async fn try_call(&mut self, method: &str, params: Value) -> Result<Value, Value> {
        self.send(method, params).await;
        loop {
            let mut message = self.receive().await;
            if message["id"] == self.last_id {
                return message.get_mut("result").map(Value::take).ok_or(message);
            }
            if let Some("Runtime.exceptionThrown" | "Runtime.consoleAPICalled" | "Log.entryAdded") =
                message["method"].as_str()
                && message["params"]["entry"]["level"] != "verbose"
            {
                self.complaints.push(message["params"].to_string());
            }
        }
    }

    /// Waits for the exit, so that nothing writes to the folder after it is removed.
    pub async fn close(mut self) {
        self.session = None;
        self.send("Browser.close", json!({})).await;
        tokio::time::timeout(PATIENCE, self.process.wait()).await.unwrap().unwrap();
    }

    async fn send(&mut self, method: &str, params: Value) {
        self.last_id += 1;
        let mut request = json!({"id": self.last_id, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        self.input.write_all(format!("{request}\0").as_bytes()).await.unwrap();
    }

    async fn receive(&mut self) -> Value {
        let mut bytes = Vec::new();
        _ = tokio::time::timeout(PATIENCE, self.output.read_until(0, &mut bytes)).await;
        let log = || fs::read_to_string(self.folder.path().join("log")).unwrap();
        assert_eq!(bytes.pop(), Some(0), "Chromium does not answer. Its log:\n{}", log());
        serde_json::from_slice(&bytes).unwrap()
    }
}
