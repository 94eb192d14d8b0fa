use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::harness::{MIB, Setup, command};
use crate::site::*;

#[tokio::test]
async fn each_form_of_hash_takes_its_password_and_no_other() {
    let setup = Setup::new(&format!("{USERS}log.level = 'trace'"));
    // A test vector of Argon2's reference implementation.
    let reference =
        "$argon2id$v=19$m=256,t=2,p=1$c29tZXNhbHQ$nf65EOgLrQMR/uIPnA4rEsF5h7TKyQwu9U1bMCHGi/4";
    setup.write("passwd", format!("reference:{reference}\n"));
    for form in ["sha512", "sha512-pbkdf2"] {
        let mut tool = command("mosquitto_passwd");
        tool.args(["-H", form, "-b"]).arg(setup.path("passwd")).args([form, &password(form)]);
        assert!(tool.status().unwrap().success());
    }
    assert!(setup.passwd(&["argon"], &password("argon")).status.success());
    assert!(setup.passwd(&["scram", "--scram"], &password("scram")).status.success());
    let file = fs::read_to_string(setup.path("passwd")).unwrap();
    for form in ["sha512:$6$", "pbkdf2:$7$", "argon:$argon2id$", "scram:SCRAM-SHA-256$"] {
        assert!(file.contains(form), "{file}");
    }

    let broker = setup.start().await;
    assert_eq!(code(&broker, anonymous("").login("reference", "password")).await, 0);
    for name in ["sha512", "sha512-pbkdf2", "argon", "scram"] {
        // The second round meets what the first has made the broker remember.
        for _ in 0..2 {
            for wrong in [&b"secret of nobody"[..], b"", b"\xff\0"] {
                assert_eq!(code(&broker, anonymous("").login(name, wrong)).await, WRONG_PASSWORD);
            }
            assert_eq!(code(&broker, user(name, "")).await, 0, "{name}");
        }
    }
    assert_eq!(
        code(&broker, Connect { password: None, ..user("argon", "") }).await,
        WRONG_PASSWORD
    );
    assert_eq!(code(&broker, user("stranger", "")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, anonymous("")).await, NOT_AUTHORIZED);
    assert_eq!(code(&broker, Connect { version: Version::V311, ..user("stranger", "a") }).await, 4);
    assert_eq!(code(&broker, Connect::new(Version::V311, "a")).await, 5);
    assert!(broker.lines_with(&["secret of"]).is_empty());
}

#[tokio::test]
async fn passwd_changes_one_line_and_keeps_the_rest() {
    let setup = Setup::new(USERS);
    let mode = || fs::metadata(setup.path("passwd")).unwrap().permissions().mode() & 0o777;
    let text = || fs::read_to_string(setup.path("passwd")).unwrap();
    assert!(setup.passwd(&["ann"], "old\n").status.success());
    assert_eq!(mode(), 0o600);

    let before = format!("# staff\r\n{}", text().trim());
    fs::write(setup.path("passwd"), &before).unwrap();
    fs::set_permissions(setup.path("passwd"), PermissionsExt::from_mode(0o640)).unwrap();
    assert!(setup.passwd(&["bob"], "any\n").status.success());
    assert!(setup.passwd(&["bob", "--delete"], "").status.success());
    assert_eq!((text(), mode()), (before + "\r\n", 0o640));

    for (args, input, complaint) in [
        (&["bob", "--delete"][..], "", "there is no user \"bob\""),
        (&["a:b"], "x", "colon"),
        (&["a\nb"], "x", "control character"),
        (&["bob"], "\n", "empty"),
    ] {
        let output = setup.passwd(args, input);
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
    assert!(setup.passwd(&["ann"], &format!("{}\r\n", password("ann"))).status.success());
    let broker = setup.start().await;
    assert_eq!(code(&broker, anonymous("").login("ann", "old")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, user("ann", "")).await, 0);
}

#[test]
fn passwd_replaces_nothing_but_a_regular_file() {
    let setup = Setup::new("");
    let _socket = std::os::unix::net::UnixListener::bind(setup.path("passwd")).unwrap();
    let refusal = String::from_utf8(setup.passwd(&["ann"], "any\n").stderr).unwrap();
    assert!(refusal.contains("not a regular file"), "{refusal}");
    assert!(!setup.path("passwd").is_file());
}

#[test]
fn passwd_changes_a_file_that_is_mounted_from_inside_and_outside() {
    let setup = Setup::new("");
    assert!(setup.passwd(&["ann"], "any\n").status.success());
    setup.write("mounted", "");
    // The last command sees the file as a container that is running would.
    let script = "mount --bind passwd mounted && echo any | \"$0\" passwd mounted bob && \
                  echo any | \"$0\" passwd passwd cyd && cut -d: -f1 mounted";
    let mut unshare = crate::harness::command("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_keelmq")]);
    let output = unshare.current_dir(setup.path("")).output().unwrap();
    assert_eq!(output.stdout, b"ann\nbob\ncyd\n", "{output:?}");
}

#[tokio::test]
async fn an_argon2id_hash_with_a_salt_of_64_bytes_logs_its_user_in() {
    let setup = Setup::new(USERS);
    // From the reference implementation, with Mosquitto's costs and lengths.
    setup.write("passwd", "ann:$argon2id$v=19$m=47104,t=1,p=1$c2FsdHNhbHRzYWx0c2FsdHNhbHRzYWx0c2FsdHNhbHRzYWx0c2FsdHNhbHRzYWx0c2FsdHNhbHRzYWx0c2FsdA$UCwdDW/Mws3EXBmdpiqSLksEuM8mRJdKD4iWoVINqN8/nQMlGBlfdxWhD/1WQmsicoZTJRHEtMVH+z9Fq0V1mw");
    let broker = setup.start().await;
    assert_eq!(code(&broker, anonymous("").login("ann", "other")).await, WRONG_PASSWORD);
    assert_eq!(code(&broker, anonymous("").login("ann", "secret")).await, 0);
}

#[tokio::test]
async fn a_wrong_login_is_logged_with_its_user_name_and_without_its_password() {
    let broker = setup(USERS, "").start().await;
    for name in ["ann", "nobody"] {
        assert_eq!(code(&broker, anonymous("pump").login(name, "hunter2")).await, WRONG_PASSWORD);
        let line = broker.logged(&[&format!("\"user\":\"{name}\"")]).await;
        assert!(
            line.has_all(&["pump", "password is wrong"]) && !line.text.contains("hunter2"),
            "{line:?}"
        );
    }
}

#[tokio::test]
async fn untidy_files_read_as_clean_ones() {
    for ending in ["\r\n", "\r", " \t\n\n\t"] {
        let setup = setup(USERS_AND_ACL, "");
        let users = fs::read_to_string(setup.path("passwd")).unwrap().replace(':', "\t: ");
        let acl = "user\tann\n  # a remark\ntopic\t deny\ta b/c\ntopic  write  a b/#\n";
        for (name, text) in [("passwd", &*users), ("acl", acl)] {
            let text = format!("\u{feff}{}", text.replace('\n', ending));
            setup.write(name, [text.as_bytes(), b"# caf\xe9"].concat());
        }
        let broker = setup.start().await;
        let mut ann = broker.connect(user("ann", "")).await;
        ann.publish(Publish::new("a b/d", "").qos(1)).await.unwrap();
        assert_eq!(
            ann.try_publish(Publish::new("a b/c", "").qos(1)).await.unwrap(),
            NOT_AUTHORIZED
        );
    }
}

#[tokio::test]
async fn a_bad_line_is_named_and_no_password_is_quoted() {
    let hash = format!("$6$AAAA${}==", "A".repeat(86));
    let greedy =
        "$argon2id$v=19$m=4000000,t=2,p=1$c29tZXNhbHQ$nf65EOgLrQMR/uIPnA4rEsF5h7TKyQwu9U1bMCHGi/4";
    for (file, text, complaint) in [
        (
            "passwd",
            "ann:hunter2",
            "passwd:3: the password is not a known hash. To mend this line, run `keelmq passwd FILE USER` with this file and the user \"ann\"",
        ),
        ("passwd", "hunter2", "passwd:3: a line is USER:HASH"),
        ("passwd", "ann:$7$101$AAAA$AAAA", "passwd:3: the hash is damaged"),
        ("passwd", &format!("ann:{greedy}"), "passwd:3: the hash asks for more than 256 MiB"),
        (
            "passwd",
            &format!("a:{hash}\na:{hash}"),
            "passwd:4: the user \"a\" is on an earlier line",
        ),
        ("passwd", "a\0n\0n\0", "passwd:3: this is not UTF-8"),
        ("acl", "ann:hunter2", "acl:3: a line starts with \"user\""),
        ("acl", "user", "acl:3: \"user\" needs a name"),
        ("acl", "user\u{a0}ann", "; the line has a no-break space"),
        ("acl", "topic", "acl:3: the topic filter is missing"),
        ("acl", "topic raed a", "acl:3: \"raed\" is not read, write"),
        ("acl", "pattern read a/#/b", "acl:3: \"a/#/b\": # is not the last level"),
    ] {
        let setup = setup(USERS_AND_ACL, "");
        setup.write(file, format!("# first\r\n\r\n{text}"));
        let output = setup.keelmq(&["check"]).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(complaint), "{said}");
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[tokio::test]
async fn listeners_differ_in_what_they_require() {
    let listeners = "[[listeners]]\n\
        [[listeners]]\nauth = { allow_anonymous = true, methods = [] }\n\
        [[listeners]]\nauth = { password_file = 'staff', acl_file = 'staff.acl' }\n\
        [[listeners]]\nauth.methods = ['scram']";
    let setup = setup(&format!("{USERS_AND_ACL}{listeners}"), "user ann\ntopic a");
    write_users(&setup.path("staff"), &["eve"]);
    setup.write("staff.acl", "user eve\ntopic a");
    let broker = setup.start().await;
    // The code of the CONNACK, or else of a publish. A name that is not checked is worth nothing.
    let (fine, wrong, denied) = (0x10, WRONG_PASSWORD, NOT_AUTHORIZED);
    for (index, expected) in [
        [Err(denied), Ok(fine), Err(wrong)],
        [Ok(denied), Ok(denied), Ok(denied)],
        [Err(denied), Err(wrong), Ok(fine)],
        [Err(denied), Err(wrong), Err(wrong)],
    ]
    .into_iter()
    .enumerate()
    {
        let mut found = Vec::new();
        for connect in [anonymous(""), user("ann", ""), user("eve", "")] {
            let mut client = knock(&listener(&broker, index), connect).await;
            found.push(match client.connack.reason {
                0 => Ok(client.try_publish(Publish::new("a", "").qos(1)).await.unwrap()),
                refusal => Err(refusal),
            });
        }
        assert_eq!(found, expected, "listener {index}");
    }
}

#[tokio::test]
async fn packets_that_follow_connect_at_once_wait_for_the_login() {
    let broker = setup(USERS, "").start().await;
    let mut watcher = broker.connect(user("root", "")).await;
    watcher.subscribe("#", 0).await.unwrap();
    for (connect, topic) in [(user("stranger", ""), "refused"), (user("ann", ""), "accepted")] {
        let mut client = Client::open(&broker.target(), Version::V5).await.unwrap();
        client.queue(connect);
        client.send(Publish::new(topic, "")).await.unwrap();
        client.recv().await.unwrap();
    }
    assert!(topics_before(&mut watcher, "accepted").await.is_empty());
}

#[tokio::test]
async fn a_hash_that_takes_an_hour_holds_up_no_client_who_has_logged_in_before() {
    let setup = setup(&format!("{USERS}node.workers = 1"), "");
    let users = fs::read_to_string(setup.path("passwd")).unwrap();
    setup.write("passwd", format!("{users}slow:$7$4000000000$AAAA${}==", "A".repeat(86)));
    let broker = setup.start().await;
    let mut ann = broker.connect(user("ann", "")).await;
    let mut waiting = Vec::new();
    for _ in 0..8 {
        waiting.push(Client::open(&broker.target(), Version::V5).await.unwrap());
        waiting.last_mut().unwrap().send(user("slow", "")).await.unwrap();
        ann.ping().await.unwrap();
    }
    assert_eq!(code(&broker, user("ann", "")).await, 0);
}

#[tokio::test]
async fn five_thousand_password_clients_all_get_in_at_once() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let setup = Setup::new(USERS);
    let mut names = Vec::from_iter((0..4000).map(|n| format!("device{n}")));
    write_users(&setup.path("passwd"), &names);
    for name in (0..20).map(|n| format!("fleet{n}")) {
        assert!(setup.passwd(&[&name], &password(&name)).status.success());
        names.extend(vec![name; 50]);
    }
    let broker = setup.start().await;
    let mut established = broker.connect(user("device0", "")).await;

    let target = Arc::new(broker.target());
    let log_in = |name: String| {
        let target = target.clone();
        async move { knock(&target, user(&name, "")).await }
    };
    let (mut logins, mut clients) = (JoinSet::from_iter(names.into_iter().map(log_in)), Vec::new());
    while let Some(client) = logins.join_next().await {
        clients.push(client.unwrap());
        if clients.len() % 100 == 0 {
            established.ping().await.unwrap();
        }
    }
    assert_eq!(broker.status().await.connections, 5001);
    // A thousand Argon2 hashes at once would take 19 GiB.
    assert!(broker.peak_rss_bytes() < 400 * MIB, "{}", broker.peak_rss_bytes());
}
