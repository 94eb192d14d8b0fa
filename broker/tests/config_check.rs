//! `keelmq check`, run as a user runs it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

/// Checks `text` as `keelmq.toml` in `folder`, and returns the exit status and all that was printed.
fn check(folder: &Path, text: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
    fs::write(folder.join("keelmq.toml"), text).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_keelmq"))
        .args(["check", "-c", "keelmq.toml"])
        .current_dir(folder)
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_valid_config_is_summarised_and_nothing_is_made() {
    let folder = tempfile::tempdir().unwrap();
    let variables = [("KEELMQ_LISTENERS__0__BIND", "localhost:1999"), ("KEELMQ_PORT", "x")];
    let (status, output) = check(folder.path(), "node.data_dir = 'a/b'", &variables);
    assert_eq!(status, Some(0), "{output}");
    assert!(output.contains("127.0.0.1:1999") && output.contains("/a/b"), "{output}");
    assert!(!folder.path().join("a").exists());
}

#[test]
fn a_mistake_exits_with_1_and_says_where_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let (status, output) = check(folder.path(), "[node]\nnaem = 'a'", &[("KEELMQ_LOG__LVL", "a")]);
    let expected = "error: keelmq.toml:2: node.naem: unknown key; did you mean node.name?\n\
        error: environment variable KEELMQ_LOG__LVL: log.lvl: unknown key; did you mean log.level?\n";
    assert_eq!((status, output.as_str()), (Some(1), expected));
}

#[test]
fn a_config_without_a_listener_fails_unless_a_variable_adds_one() {
    let folder = tempfile::tempdir().unwrap();
    let (status, output) = check(folder.path(), "listeners = []", &[]);
    assert_eq!(status, Some(1), "{output}");
    assert!(output.contains(":1: listeners: ") && output.contains("no client can"), "{output}");
    let added = [("KEELMQ_LISTENERS__0__BIND", "unix:mqtt.sock")];
    assert_eq!(check(folder.path(), "listeners = []", &added).0, Some(0));
}

#[test]
fn a_path_that_cannot_be_used_is_named_with_its_key() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("blank"), " \n").unwrap();
    std::os::unix::fs::symlink("unmounted", folder.path().join("dangling")).unwrap();
    for (key, path) in [
        ("node.data_dir", "blank"),
        ("node.data_dir", "blank/data"),
        ("node.data_dir", "dangling"),
        ("admin.token_file", "missing"),
        ("admin.token_file", "blank"),
    ] {
        let (status, output) = check(folder.path(), &format!("{key} = '{path}'"), &[]);
        assert_eq!(status, Some(1), "{output}");
        assert!(output.starts_with(&format!("error: {key}: {path}: ")), "{output}");
    }
}

#[test]
fn a_token_that_others_can_read_gets_a_warning_in_the_log_format() {
    let folder = tempfile::tempdir().unwrap();
    let token = folder.path().join("token");
    fs::write(&token, "hunter2\n").unwrap();
    let log = |mode, level| {
        fs::set_permissions(&token, fs::Permissions::from_mode(mode)).unwrap();
        let text = format!("admin.token_file = 'token'\n[log]\nformat = 'json'\nlevel = '{level}'");
        let (status, output) = check(folder.path(), &text, &[]);
        assert!(status == Some(0) && !output.contains("hunter2"), "{output}");
        serde_json::from_str::<serde_json::Value>(output.lines().last().unwrap()).ok()
    };
    assert_eq!(log(0o644, "warn").unwrap()["level"], "WARN");
    assert_eq!(log(0o644, "error"), None);
    assert_eq!(log(0o600, "warn"), None);
}
