//! What single entries of the file become, also those that only Mosquitto 2.1 writes.

use keelmq::user_list::dynamic_security::{DynamicSecurity, read};
use keelmq_storage::directory::{Row, User};
use serde_json::{Value, json};

const SEND: &str = "publishClientSend";
const RECEIVE: &str = "publishClientReceive";
const PATTERN: &str = "subscribePattern";
const LITERAL: &str = "subscribeLiteral";

/// The ACLs go from the highest priority down. `!` before a topic makes a denial.
fn role(name: &str, acls: &[(&str, &str)]) -> Value {
    let acl = |&(kind, topic): &(&str, &str)| {
        let (allow, topic) = (!topic.starts_with('!'), topic.trim_start_matches('!'));
        json!({"acltype": kind, "topic": topic, "allow": allow})
    };
    json!({"rolename": name, "acls": Vec::from_iter(acls.iter().map(acl))})
}

/// A file of Mosquitto 2.1 with its default access, and one client that has all the roles in order.
fn file(client: &str, roles: &[Value]) -> Value {
    let link =
        |(role, rank): (&Value, i32)| json!({"rolename": role["rolename"], "priority": -rank});
    json!({
        "changeIndex": 1,
        "defaultACLAccess": {RECEIVE: true, "unsubscribe": true},
        "clients": [{"username": client, "roles": Vec::from_iter(roles.iter().zip(0..).map(link))}],
        "roles": roles,
    })
}

fn convert(file: &Value) -> DynamicSecurity {
    read(file.to_string().as_bytes()).unwrap()
}

fn user(converted: &DynamicSecurity) -> &User {
    let Some(Row::User(_, user)) = converted.rows.last() else { panic!("{converted:?}") };
    user
}

/// Each role of the client, as `NAME: PUBLISH | SUBSCRIBE | DENY`.
fn roles(converted: &DynamicSecurity) -> Vec<String> {
    let roles = converted.rows.iter().filter_map(|row| match row {
        Row::Role(name, it) if user(converted).roles.contains(name) => {
            let lists = [&it.publish, &it.subscribe, &it.deny].map(|list| list.join(" "));
            Some(format!("{name}: {}", lists.join(" | ")))
        }
        _ => None,
    });
    roles.collect()
}

fn has_note(converted: &DynamicSecurity, text: &str) -> bool {
    converted.notes.iter().any(|note| note.contains(text))
}

#[test]
fn the_usual_roles_keep_their_names_and_their_rights() {
    let device = role("device", &[(SEND, "data/%c/#"), (SEND, "!#"), (PATTERN, "cmd/%u/#")]);
    let viewer = role("viewer", &[(RECEIVE, "!site/keys/#"), (PATTERN, "site/#"), (LITERAL, "t")]);
    let converted = convert(&file("ann", &[device, viewer]));
    let expected = ["device: data/%c/# | cmd/%u/# | ", "viewer:  | site/# t | site/keys/#"];
    assert_eq!(roles(&converted), expected);
    assert!(!has_note(&converted, "role \""), "{:?}", converted.notes);
}

#[test]
fn roles_whose_order_matters_become_one() {
    let [ban, all] = [role("ban", &[(SEND, "!a/b")]), role("all", &[(SEND, "a/#")])];
    assert_eq!(
        roles(&convert(&file("ann", &[ban.clone(), all.clone()]))),
        ["ban+all: a/# |  | a/b"]
    );
    assert_eq!(roles(&convert(&file("ann", &[all, ban]))), ["all: a/# |  | ", "ban:  |  | "]);
}

#[test]
fn a_denial_that_takes_more_than_it_did_is_noted() {
    let converted =
        convert(&file("ann", &[role("r", &[(SEND, "!a/set"), (SEND, "a/#"), (PATTERN, "a/#")])]));
    assert_eq!(roles(&converted), ["r: a/# | a/# | a/set"]);
    assert!(has_note(
        &converted,
        "role \"r\": the denial of \"a/set\" also stops reading \"a/set\""
    ));
}

#[test]
fn a_placeholder_counts_only_where_the_plugin_fills_it_in() {
    let acls =
        [(SEND, "!a/x%u"), (SEND, "a/#"), (SEND, "b/%u"), (SEND, "c/x%c"), (LITERAL, "d/%u")];
    let mut file = file("ann", &[role("r", &acls)]);
    assert_eq!(roles(&convert(&file)), ["r: a/# b/%u |  | a/+"]);
    file["clients"][0]["username"] = "ann/x".into();
    assert_eq!(roles(&convert(&file)), ["r-2: a/# |  | a/+"]);
    file.as_object_mut().unwrap().remove("changeIndex");
    assert_eq!(roles(&convert(&file)), ["r: a/# |  | a/+"]);
    assert!(has_note(&convert(&file), "\"b/%u\" is left out: to Mosquitto 2.0"));
}

#[test]
fn a_filter_that_could_not_be_subscribed_to_grants_nothing() {
    let mut strict = role("strict", &[]);
    strict["allowwildcardsubs"] = false.into();
    let cases = [
        (strict, (LITERAL, "a/#")),
        (role("r", &[(LITERAL, "!a/#")]), (LITERAL, "a/#")),
        (role("r", &[(PATTERN, "!$share/#")]), (PATTERN, "$share/g/a/#")),
    ];
    for (first, acl) in cases {
        let second = role("s", &[acl]);
        assert_eq!(roles(&convert(&file("ann", &[role("s", &[acl])]))), ["s:  | a/# | "]);
        let roles = roles(&convert(&file("ann", &[first, second])));
        assert!(roles.iter().all(|role| role.ends_with(":  |  | ")), "{roles:?}");
    }
}

#[test]
fn no_acl_opens_a_tenant() {
    let acls = [(SEND, "$tenant/a/#"), (PATTERN, "$tenant/#"), (PATTERN, "$share/g/$tenant/#")];
    let mut file = file("ann", &[role("r", &acls)]);
    file["defaultACLAccess"] = json!({SEND: true, RECEIVE: true, "subscribe": true});
    assert_eq!(roles(&convert(&file)), ["r: # | # $SYS/# | "]);
}

#[test]
fn a_client_without_roles_has_the_default_access_and_anonymous_clients_are_noted() {
    let mut file = file("ann", &[]);
    assert!(user(&convert(&file)).roles.is_empty());
    (file["defaultACLAccess"][SEND], file["anonymousGroup"]) = (true.into(), "guests".into());
    assert_eq!(roles(&convert(&file)), ["default-access: # |  | "]);
    assert!(has_note(&convert(&file), "anonymousGroup \"guests\": left out"));
}

#[test]
fn more_roles_than_a_user_may_have_become_one() {
    let many = (0..65).map(|it| role(&format!("role-{it}"), &[(SEND, &format!("t/{it}"))]));
    let converted = convert(&file("ann", &Vec::from_iter(many)));
    let [name] = &user(&converted).roles[..] else { panic!("{converted:?}") };
    assert!(name.len() <= 256);
    assert_eq!(roles(&converted)[0].matches(" t/").count(), 65);
}

#[test]
fn an_encoded_password_is_kept_whatever_the_line_endings() {
    let hash = format!("$7$1000$c2FsdA==${}==", "A".repeat(86));
    let clients = json!({"clients": [{"username": "ann", "encoded_password": hash}]});
    let text = format!("\u{feff}{clients:#}\n").replace('\n', "\r\n");
    assert_eq!(user(&read(text.as_bytes()).unwrap()).password.as_deref(), Some(&*hash));
}

#[test]
fn a_bad_entry_is_named_and_no_password_is_quoted() {
    let second = |client: Value| json!({"clients": [{"username": "ann"}, client]});
    let only = |role: Value| json!({"roles": [role]});
    let topics = Vec::from_iter((0..1001).map(|number| format!("t/{number}")));
    let many = Vec::from_iter(topics.iter().map(|topic| (SEND, &**topic)));
    let cases = [
        (second(json!({"username": "ann"})), "clients[1] \"ann\": an earlier entry"),
        (second(json!({"username": "b\u{1b}"})), "clients[1] \"b\\u{1b}\": its name"),
        (
            second(json!({"username": "b", "Disabled": true})),
            "clients[1] \"b\": write \"Disabled\"",
        ),
        (second(json!({"username": "b", "password": "hunter2"})), "clients[1] \"b\": its password"),
        (second(json!({"username": "b", "encoded_password": "$hunter2"})), "clients[1] \"b\": "),
        (second("b:hunter2".into()), "clients[1] \"\": it is not an object"),
        (only(role("r", &[(SEND, "a"), (SEND, "a/#/b")])), "roles[0] \"r\": acls[1]: "),
        (only(role("r", &[(SEND, "a"), (SEND, "!a")])), "roles[0] \"r\": acls[1]: an earlier"),
        (only(role("r", &many)), "roles[0] \"r\": its rights take 1001 rules"),
        (json!({"users": []}), "this is not a dynamic-security file"),
    ];
    for (file, start) in cases {
        let error = read(file.to_string().as_bytes()).unwrap_err();
        assert!(error.starts_with(start) && !error.contains("hunter2"), "{error}");
    }
}
