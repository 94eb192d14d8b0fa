//! Importing many users from a file.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use keelmq_conformance::wire::Publish;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Broker, Cluster, Stop, eventually, files};
use crate::site::{Account, USERS, WRONG_PASSWORD, code, farewell, make_token, publish, put};

/// The password `secret`, with the salt `saltsaltsalt`.
const HASH: &str = "$6$c2FsdHNhbHRzYWx0$3aiBbchfIZo+1WYrkPzJjQxZ79F/NmwLQ+wF073kTd+6\
    ANhaic8G/jWF/X4sqSFUKpLNdm1FZjBck6HQ8knM3A==";
const PBKDF2_HASH: &str = "$7$101$c2FsdHNhbHRzYWx0$Hd71hnNoKcARd6Fkl1rUE+opfs3V78ZJB2Ag\
    XXC1kaKQiWfi5S5qX7D1mY5b+bIzvyidWMnS8VA+YAsAygq9EA==";

/// More than one step of the import stages.
const MANY: usize = 2500;

async fn start() -> Broker {
    let broker = Broker::start(USERS).await;
    add_role(&broker).await;
    broker
}

async fn add_role(broker: &Broker) {
    put(broker, "roles/device", json!({"publish": ["data/%u"]})).await;
}

fn account(name: &str, password: &str) -> Account {
    Account { name: name.into(), password: password.into() }
}

fn password_file(count: usize) -> String {
    (0..count).map(|number| format!("dev-{number}:{HASH}\n")).collect()
}

async fn total(broker: &Broker) -> u64 {
    broker.call("GET", "users?limit=1").await["total"].as_u64().unwrap()
}

/// What `keelmq users import NAME ARGS` prints, on standard output or else on standard error.
async fn import(broker: &Broker, name: &str, file: &str, args: &[&str]) -> Result<String, String> {
    broker.setup.write(name, file);
    let mut command = broker.setup.command(&[&["users", "import", name], args].concat());
    command.current_dir(broker.setup.path(""));
    let output = tokio::process::Command::from(command).output().await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// The accounts in a file of generated passwords, with their names as they are written there.
fn generated(broker: &Broker, name: &str) -> Vec<Account> {
    let text = fs::read_to_string(broker.setup.path(name)).unwrap();
    let rows = text.strip_prefix("name,password\n").unwrap().lines();
    rows.map(|row| row.split_once(',').unwrap()).map(|(name, it)| account(name, it)).collect()
}

/// Sends the head of a request, whose body is to have `length` bytes.
async fn begin(broker: &Broker, query: &str, length: usize) -> TcpStream {
    let mut stream = TcpStream::connect(broker.setup.admin_address()).await.unwrap();
    let token = broker.token();
    let head = format!(
        "POST /api/v1/imports?{query} HTTP/1.1\r\nAuthorization: Bearer {token}\r\n\
         Content-Length: {length}\r\nExpect: 100-continue\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await.unwrap();
    let mut go_on = [0; 25];
    stream.read_exact(&mut go_on).await.unwrap();
    assert_eq!(&go_on, b"HTTP/1.1 100 Continue\r\n\r\n");
    stream
}

/// Like a browser, it reads the answer only once it has sent all.
async fn post_as(broker: &Broker, token: &str, query: &str, file: &str) -> (u16, Value) {
    let url = format!("http://{}/api/v1/imports?{query}", broker.setup.admin_address());
    let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build();
    let request = agent.new_agent().post(url).header("Authorization", format!("Bearer {token}"));
    let file = file.to_owned();
    let send = move || {
        let mut response = request.send(file).unwrap();
        let body = response.body_mut().read_to_string().unwrap();
        (response.status().as_u16(), serde_json::from_str(&body).unwrap())
    };
    tokio::task::spawn_blocking(send).await.unwrap()
}

async fn post(broker: &Broker, query: &str, file: &str) -> (u16, Value) {
    post_as(broker, &broker.token(), query, file).await
}

/// Waits until the journal has the first row of a [`password_file`].
async fn until_staged(broker: &Broker) {
    eventually("a staged row", async || {
        let journal = files(&broker.setup.data_dir().join("journal"));
        let mut all = journal.keys().filter_map(|path| fs::read(path).ok());
        let has_row = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains("dev-0");
        all.any(has_row).then_some(()).ok_or("none")
    })
    .await;
}

#[tokio::test]
async fn the_users_of_a_csv_file_log_in_as_its_columns_say() {
    let broker = start().await;
    let file = format!(
        "\u{feff}Username;Password;Password Hash;Tenant;Roles;Client ID;Disabled\r\n\
         plain;\"a;b\";;;device;;\r\n\
         tied;;{HASH};acme;device;only;no\r\n\
         off;;{HASH};;device;;TRUE\r\n\
         certified;;none;;;;\r\n"
    );
    let said = import(&broker, "users.csv", &file, &[]).await.unwrap();
    assert!(
        said.starts_with("Imported 4 users.\nnote: Tenants that the file names: acme."),
        "{said}"
    );
    assert!(said.contains("may do nothing: 1.") && said.contains("Plain passwords: 1."), "{said}");

    let mut plain = broker.connect(account("plain", "a;b").login("plain")).await;
    publish(&mut plain, &["data/plain"]).await;
    assert_eq!(code(&broker, account("tied", "secret").login("only")).await, 0);
    assert_ne!(code(&broker, account("tied", "secret").login("another")).await, 0);
    assert_eq!(broker.call("GET", "users/tied").await["tenant"], "acme");
    assert_ne!(code(&broker, account("off", "secret").login("off")).await, 0);
    assert_eq!(code(&broker, account("certified", "none").login("c")).await, WRONG_PASSWORD);
}

#[tokio::test]
async fn a_password_file_and_a_dynamic_security_file_bring_their_passwords() {
    let broker = start().await;
    let args = ["--role", "device", "--tenant", "acme"];
    let said = import(&broker, "passwd", &password_file(2), &args).await;
    assert_eq!(said.unwrap(), "Imported 2 users.\n");
    publish(&mut broker.connect(account("dev-1", "secret").login("d")).await, &["data/dev-1"])
        .await;
    assert_eq!(broker.call("GET", "users/dev-1").await["tenant"], "acme");

    let acl = json!({"acltype": "publishClientSend", "topic": "meters/#", "allow": true});
    let file = json!({
        "roles": [{"rolename": "meter", "acls": [acl]}],
        "clients": [{"username": "m", "encoded_password": PBKDF2_HASH, "roles": [{"rolename": "meter"}]}],
    });
    let said = import(&broker, "dynsec.json", &file.to_string(), &[]).await.unwrap();
    assert!(said.starts_with("Imported 1 user and 1 role.\n"), "{said}");
    let mut meter = broker.connect(account("m", "secret").login("m")).await;
    publish(&mut meter, &["meters/1"]).await;
    assert!(meter.publish(Publish::new("data/m", "x").qos(1)).await.is_err());
    let said = import(&broker, "dynsec.json", &file.to_string(), &[]).await.unwrap_err();
    assert!(said.contains("the role \"meter\" exists already"), "{said}");
}

#[tokio::test]
async fn generated_passwords_go_to_a_private_file_that_is_never_overwritten() {
    let broker = start().await;
    let (file, out) = ("name\na\n=b\n", broker.setup.path("out.csv"));
    let args = ["--role", "device", "--generate-passwords", "out.csv"];
    let said = import(&broker, "a.csv", file, &[&args[..], &["--dry-run"]].concat()).await.unwrap();
    assert!(
        said.contains("Would import 2 users") && said.contains("generate 2 passwords"),
        "{said}"
    );
    let said = import(&broker, "a.csv", "Title\n\nname\na\n\na\n", &args).await.unwrap_err();
    assert!(said.contains("a.csv: line 6: the user \"a\" is there twice"), "{said}");
    assert!(!out.exists() && total(&broker).await == 0);

    import(&broker, "a.csv", file, &args).await.unwrap();
    assert_eq!(fs::metadata(&out).unwrap().permissions().mode() & 0o777, 0o600);
    let said = import(&broker, "b.csv", "name\nc\n", &args).await.unwrap_err();
    assert!(said.contains("out.csv exists"), "{said}");

    // The file has grown, and only its new user gets a password.
    let again = ["--replace", "--generate-passwords", "more.csv"];
    import(&broker, "a.csv", &format!("{file}c\n"), &again).await.unwrap();
    let accounts = [generated(&broker, "out.csv"), generated(&broker, "more.csv")].concat();
    assert_eq!(Vec::from_iter(accounts.iter().map(|it| &*it.name)), ["a", "'=b", "c"]);
    for Account { name, password } in accounts {
        assert_eq!(code(&broker, account(name.trim_matches('\''), &password).login("x")).await, 0);
    }
}

#[tokio::test]
async fn the_api_answers_with_the_passwords_that_it_generates() {
    let broker = start().await;
    let query = "format=csv&roles=device&generate_passwords=true&replace=true";
    let (_, dry) = post(&broker, &format!("{query}&dry_run=true"), "name\na\n").await;
    assert_eq!(
        (&dry["users"], &dry["generated"], total(&broker).await),
        (&json!(1), &json!([]), 0)
    );

    let (_, first) = post(&broker, query, "name\na\n").await;
    let (_, second) = post(&broker, query, "name\na\nb\n").await;
    for (answer, name) in [(first, "a"), (second, "b")] {
        let password = answer["generated"][0]["password"].as_str().unwrap();
        assert_eq!(answer["generated"], json!([{"name": name, "password": password}]));
        assert_eq!(code(&broker, account(name, password).login(name)).await, 0);
        assert!(broker.log().iter().all(|line| !line.text.contains(password)));
    }
}

#[tokio::test]
async fn a_bad_row_is_named_and_nothing_is_imported() {
    let broker = start().await;
    put(&broker, "users/known", json!({"password_hash": HASH})).await;
    let good = format!("name,password_hash,roles\nfirst,{HASH},device\n");
    let cases = [
        ("", format!("first,{HASH},"), 400, "the user \"first\" is there twice"),
        ("", format!("known,{HASH},"), 409, "the user \"known\" exists already"),
        ("", format!("b,{HASH},boss"), 400, "there is no role \"boss\""),
        ("&dry_run=true", format!("b,{HASH},boss"), 400, "there is no role \"boss\""),
        ("", "b,hunter2,".into(), 400, "the password is not a known hash"),
        ("&replace=true", "b,,".into(), 400, "the row has no password"),
        ("&replace=true", "known,none,".into(), 400, "the user has a password"),
    ];
    for (flags, row, status, cause) in cases {
        let (code, answer) =
            post(&broker, &format!("format=csv{flags}"), &(good.clone() + &row)).await;
        let error = answer["error"].as_str().unwrap();
        assert!(code == status && error.starts_with(&format!("line 3: {cause}")), "{code} {error}");
    }
    // The first has rows staged before it, and the second far more behind it than a socket holds.
    let (late, early) = (password_file(MANY) + "oops\n", "oops\n".repeat(4_000_000));
    for (file, line) in [(late, MANY + 1), (early, 1)] {
        let cause = format!("line {line}: a line of a password file is USER:HASH");
        assert_eq!(post(&broker, "format=password_file", &file).await.1["error"], cause);
        let said = import(&broker, "passwd", &file, &[]).await.unwrap_err();
        assert_eq!(said, format!("error: passwd: {cause}. Nothing has been imported\n"));
    }
    assert_eq!(post(&broker, "format=csv", "name\n").await.1["error"], "the file has no users");
    assert_eq!(total(&broker).await, 1);
}

#[tokio::test]
async fn a_file_that_is_too_large_is_refused_before_it_is_read() {
    let broker = start().await;
    fs::File::create(broker.setup.path("big.json")).unwrap().set_len(257 << 20).unwrap();
    let path = broker.setup.path("big.json");
    let output = broker.setup.keelmq(&["users", "import", path.to_str().unwrap()]).await;
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains("the file is larger than 256.0 MiB"), "{said}");
}

#[tokio::test]
async fn a_store_that_is_low_on_space_takes_no_import() {
    let broker = Broker::start(&format!("{USERS}storage.min_free_space = '1000 TiB'")).await;
    broker.status_where(|status| status.low_on_space).await;
    let args = ["--generate-passwords", "out.csv"];
    let said = import(&broker, "a.csv", "name\na\n", &args).await.unwrap_err();
    assert!(said.contains("low on disk space") && !broker.setup.path("out.csv").exists(), "{said}");
}

#[tokio::test]
async fn replacing_closes_only_the_connections_whose_login_has_changed() {
    let broker = start().await;
    let file = |password: &str| {
        format!("name,password,password_hash\nsame,one,\nhashed,,{HASH}\nchanged,{password},\n")
    };
    import(&broker, "a.csv", &file("two"), &["--role", "device"]).await.unwrap();
    put(&broker, "users/off", json!({"password_hash": HASH, "disabled": true, "client_id": "c"}))
        .await;
    let mut same = broker.connect(account("same", "one").login("same")).await;
    let mut hashed = broker.connect(account("hashed", "secret").login("hashed")).await;
    let mut changed = broker.connect(account("changed", "two").login("changed")).await;

    import(&broker, "a.csv", &(file("three") + "off,,\n"), &["--replace"]).await.unwrap();
    farewell(&mut changed).await;
    assert_eq!(code(&broker, account("changed", "three").login("changed")).await, 0);
    // The file has no column for roles, client ids or `disabled`, so those stay.
    publish(&mut same, &["data/same"]).await;
    publish(&mut hashed, &["data/hashed"]).await;
    let off = broker.call("GET", "users/off").await;
    assert_eq!(
        json!([off["disabled"], off["client_id"], off["scheme"]]),
        json!([true, "c", "sha512"])
    );
}

#[tokio::test]
async fn a_tenants_token_imports_only_into_its_tenant() {
    let broker = start().await;
    put(&broker, "tenants/acme", json!({})).await;
    put(&broker, "users/other", json!({"password_hash": HASH})).await;
    let token = make_token(&broker, "acme").await;
    let query = "format=csv&generate_passwords=true&replace=true";
    for rows in ["a@acme,\nother,", "a@acme,\nb@acme,globex"] {
        let (code, answer) = post_as(&broker, &token, query, &format!("name,tenant\n{rows}")).await;
        assert!(code == 403 && answer["error"].as_str().unwrap().starts_with("line 3"), "{answer}");
    }
    assert_eq!(post_as(&broker, &token, query, "name\na@acme").await.0, 200);
    assert_eq!(broker.call("GET", "users/a@acme").await["tenant"], "acme");
    assert_eq!(total(&broker).await, 2);
}

#[tokio::test]
async fn a_caller_that_hangs_up_imports_nothing() {
    // The first ends with a whole line. The second arrives in full, and is then slow to hash.
    let plain = String::from_iter((0..900).map(|number| format!("dev-{number},x\n")));
    let cases =
        [("password_file", password_file(MANY), 1), ("csv", format!("name,password\n{plain}"), 0)];
    for (format, file, missing) in cases {
        let (broker, query) = (start().await, format!("format={format}"));
        let mut stream = begin(&broker, &query, file.len() + missing).await;
        stream.write_all(file.as_bytes()).await.unwrap();
        drop(stream);
        broker.logged(&["admin request", "/imports"]).await;
        assert_eq!(total(&broker).await, 0, "{format}");
    }
}

#[tokio::test]
async fn a_crash_leaves_all_of_an_import_or_nothing() {
    let (mut broker, file) = (start().await, password_file(4 * MANY));
    let query = "format=password_file";
    let mut stream = begin(&broker, query, file.len()).await;
    stream.write_all(&file.as_bytes()[..file.len() / 4]).await.unwrap();
    until_staged(&broker).await;
    broker.restart(Stop::Kill).await;
    assert_eq!(total(&broker).await, 0);

    let mut stream = begin(&broker, query, file.len()).await;
    stream.write_all(file.as_bytes()).await.unwrap();
    let until_total = async |broker: &Broker, least: usize| {
        let check = async || Some(total(broker).await).filter(|it| *it >= least as u64).ok_or(());
        eventually("more users", check).await
    };
    until_total(&broker, 1).await;
    broker.restart(Stop::Kill).await;
    assert_eq!(until_total(&broker, 4 * MANY).await, 4 * MANY as u64);
    assert_eq!(code(&broker, account("dev-9999", "secret").login("d")).await, 0);
}

#[tokio::test]
async fn an_import_holds_on_every_node_once_it_is_answered() {
    let mut cluster = Cluster::start(3, USERS).await;
    add_role(&cluster[0]).await;
    let leader = cluster.settle(3).await.shards[0].leader.clone();
    let follower = &cluster[usize::from(leader.as_deref() == Some("n0"))];
    import(follower, "passwd", &password_file(MANY), &["--role", "device"]).await.unwrap();
    let mut clients = Vec::new();
    for (index, node) in cluster.nodes.iter().enumerate() {
        let name = format!("dev-99{index}");
        let client = clients.push_mut(node.connect(account(&name, "secret").login(&name)).await);
        publish(client, &[&format!("data/{name}")]).await;
    }
    let file = "name,disabled\ndev-990,yes\ndev-991,yes\ndev-992,yes\n";
    import(follower, "off.csv", file, &["--replace"]).await.unwrap();
    for (node, client) in cluster.nodes.iter().zip(&mut clients) {
        assert_ne!(code(node, account("dev-990", "secret").login("late")).await, 0);
        farewell(client).await;
    }
}

#[tokio::test]
async fn an_import_that_loses_its_leader_says_truly_how_it_has_ended() {
    let (mut cluster, file) = (Cluster::start(3, USERS).await, password_file(MANY));
    let leader = cluster.settle(3).await.shards[0].leader.clone().unwrap();
    let leader: usize = leader[1..].parse().unwrap();
    let (follower, (head, rest)) = ((leader + 1) % 3, file.split_at(file.len() / 2));
    let mut stream = begin(&cluster[follower], "format=password_file", file.len()).await;
    stream.write_all(head.as_bytes()).await.unwrap();
    until_staged(&cluster[follower]).await;
    cluster[leader].stop(Stop::Kill).await;

    let mut answer = String::new();
    stream.write_all(rest.as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    let is_imported = answer.starts_with("HTTP/1.1 200");
    assert!(is_imported || answer.contains("nothing has been imported"), "{answer}");
    cluster[follower].until_ready().await;
    assert_eq!(total(&cluster[follower]).await, if is_imported { MANY as u64 } else { 0 });
}
