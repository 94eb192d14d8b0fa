//! What `keelmq import` makes of the dynamic-security plugin and of mount points.

use crate::import::{Imported, import};

const PLUGIN: &str = "/usr/lib/mosquitto_dynamic_security.so";

fn plugin(directive: &str, file: &str) -> String {
    format!("{directive} {PLUGIN}\nplugin_opt_config_file {file}")
}

fn tenants(imported: &Imported) -> Vec<&str> {
    imported.config.listeners.iter().map(|it| it.tenant.as_deref().unwrap_or_default()).collect()
}

#[test]
fn beside_the_plugin_only_stored_users_get_in() {
    let others = "allow_anonymous true\npassword_file /p\nacl_file /a";
    let imported = import(&format!("listener 1 ::1\n{others}\n{}", plugin("plugin", "/my users")));
    let auth = &imported.config.auth;
    assert_eq!((auth.users, auth.allow_anonymous), (true, Some(false)));
    assert_eq!((&auth.password_file, &auth.acl_file), (&None, &None));
    assert_eq!(imported.named(), ["password_file", "acl_file", "plugin", "plugin"]);
    assert!(imported.notes.contains("`keelmq users import '/my users'`"), "{}", imported.notes);
}

#[test]
fn the_plugin_of_one_listener_gives_only_that_one_stored_users() {
    let open = "allow_anonymous true\npassword_file /p";
    let (own, loaded) = (plugin("plugin", "/d"), plugin("plugin_load dynsec", "/d"));
    let confs = [
        format!(
            "per_listener_settings true\nlistener 1 ::1\n{open}\nlistener 2 ::1\n{open}\n{own}"
        ),
        format!("{open}\n{loaded}\nlistener 1 ::1\nlistener 2 ::1\nplugin_use dynsec"),
    ];
    for conf in confs {
        let config = import(&conf).config;
        let logins = config.listeners.iter().map(|it| {
            let file = it.auth.password_file.as_ref().or(config.auth.password_file.as_ref());
            let users = it.auth.users.unwrap_or(config.auth.users);
            (users, config.allows_anonymous(it), file.is_some_and(|file| file.ends_with("p")))
        });
        assert_eq!(Vec::from_iter(logins), [(false, true, true), (true, false, false)], "{conf}");
    }
}

#[test]
fn beside_the_plugin_a_certificate_must_name_a_stored_user() {
    let tls = "certfile /c\nkeyfile /k\ncafile /ca\nrequire_certificate true";
    let plugin = plugin("global_plugin", "/d");
    let imported = import(&format!("{plugin}\nlistener 1\n{tls}\nuse_identity_as_username true"));
    assert!(imported.config.listeners[0].tls.as_ref().unwrap().stored_users);
}

#[test]
fn a_plugin_or_a_mount_point_that_cannot_be_carried_over_holds_its_listeners_back() {
    let (a, b) = (plugin("plugin", "/a"), plugin("plugin", "/b"));
    let cases = [
        (format!("plugin {PLUGIN}"), "without plugin_opt_config_file"),
        (format!("{a}\nplugin /other.so"), "there are no plugins"),
        (format!("{a}\nlistener 3 ::1\n{b}"), "different dynamic-security files"),
        (format!("{a}\nmount_point acme/"), "roles have the mount point in their topics"),
        ("mount_point a/\nlistener 3 ::1\nmount_point a/b/".into(), "shares topics"),
        ("mount_point a\nlistener 3 ::1\nmount_point ab/".into(), "shares topics"),
    ];
    for (more, why) in cases {
        let imported =
            import(&format!("per_listener_settings true\nlistener 1 ::1\nlistener 2 ::1\n{more}"));
        assert_eq!(imported.config.listeners.len(), 1, "{more}");
        assert!(imported.notes.contains(why), "{}", imported.notes);
    }
}

#[test]
fn each_mount_point_gets_a_tenant_of_its_own() {
    let long = "x".repeat(100);
    let prefixes = ["acme/", "a/b/", "a b/", "acme/", "/", "日本/", &long];
    let listener = |(prefix, port)| format!("listener {port} ::1\nmount_point {prefix}\n");
    let imported = import(&String::from_iter(prefixes.into_iter().zip(1..).map(listener)));
    let expected = ["acme", "a-b", "a-b-3", "acme", "tenant", "tenant-5", &long[..56]];
    assert_eq!(tenants(&imported), expected);
    assert!(imported.notes.contains("`--mount-point 'a-b-3=a b/'`"), "{}", imported.notes);
}

#[test]
fn a_bridge_whose_wildcard_covered_a_mount_point_is_noted() {
    let topics = "topic # out\ntopic +/t in\ntopic other/# both";
    let imported =
        import(&format!("listener 1 ::1\nmount_point a/\nconnection c\naddress h\n{topics}"));
    assert_eq!(imported.notes.matches("it no longer covers \"a/\"").count(), 2);
    assert!(imported.config.bridges[0].topics.iter().all(|topic| topic.local_prefix.is_empty()));
}
