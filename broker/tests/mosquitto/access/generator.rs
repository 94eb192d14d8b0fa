//! Random Mosquitto configs, with their included files and ACLs.
//!
//! Every listener is on 127.0.0.1. Mosquitto 2.0 opens its default listener on all interfaces when
//! that gets a password file or TLS and no address, so it then gets only lines that do not open it.

use std::collections::HashSet;

use fastrand::Rng;

use super::site::Site;

/// Bytes, numbers and Mosquitto each put these in another order.
const INCLUDED: [&str; 6] = ["10.conf", "9.conf", "a.conf", "B.conf", "b.conf", "_z.conf"];

const FILTERS: [&str; 12] = [
    "#",
    "+/#",
    "public/#",
    "home/#",
    "home/+",
    "home/safe/#",
    "dev/#",
    "+/+",
    "+/+/x",
    "of/ann/#",
    "$app/#",
    "$SYS/#",
];

const PATTERNS: [&str; 8] =
    ["dev/%c", "dev/%c/#", "%c/#", "of/%u/#", "dev/%u", "+/%u/+", "dev/#", "public/#"];

const LISTENER_EXTRAS: [&str; 7] = [
    "max_qos 2",
    "max_qos 1",
    "max_connections -1",
    "protocol mqtt",
    "socket_domain ipv4",
    "use_username_as_clientid true",
    "use_username_as_clientid false",
];

const BROKER_EXTRAS: [&str; 8] = [
    "persistence false",
    "retain_available true",
    "retain_available false",
    "max_queued_messages 5000",
    "max_keepalive 1000",
    "# allow_anonymous true",
    "check_retain_source false",
    "clientid_prefixes p",
];

/// Whose settings the next lines are, going by Mosquitto 2.0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Owner {
    Broker,
    DefaultListener,
    Listener(u16),
}

struct Generator<'a, 'b> {
    site: &'a mut Site<'b>,
    rng: &'a mut Rng,
    is_per_listener: bool,
    has_default_listener: bool,
    /// The default listener's lines, until they have found a place.
    default_listener: Option<String>,
    /// Mosquitto 2.0 refuses a second line with a path or a text.
    written: HashSet<(Owner, &'static str)>,
    text: String,
}

pub fn generate(site: &mut Site<'_>, rng: &mut Rng) {
    for name in ["acl0", "acl1"] {
        site.write(name, &acl(rng));
    }
    let (is_per_listener, has_default_listener) = (rng.u8(..5) < 3, rng.u8(..4) == 0);
    let default_listener =
        has_default_listener.then(|| format!("port {}\nbind_address 127.0.0.1", site.add_port()));
    let (written, text) = Default::default();
    Generator { site, rng, is_per_listener, has_default_listener, default_listener, written, text }
        .files();
}

fn acl(rng: &mut Rng) -> String {
    let mut text = String::new();
    let mut users = vec!["ann", "bob", "ann", "root"];
    rng.shuffle(&mut users);
    for user in [None].into_iter().chain(users.into_iter().map(Some)) {
        text.extend(user.map(|user| format!("user {user}\n")));
        if user == Some("root") {
            text += "topic #\ntopic $app/#\n";
            continue;
        }
        for _ in 0..rng.u8(..4) {
            let access = rng.choice(["", "read ", "write ", "readwrite ", "deny "]).unwrap();
            text += &match rng.u8(..3) {
                0 => format!("pattern {access}{}\n", rng.choice(PATTERNS).unwrap()),
                _ => format!("topic {access}{}\n", rng.choice(FILTERS).unwrap()),
            };
        }
    }
    text
}

impl Generator<'_, '_> {
    fn files(mut self) {
        let ports_before = self.site.listeners();
        let mut names = INCLUDED;
        self.rng.shuffle(&mut names);
        for name in &names[..self.rng.usize(..4)] {
            self.body();
            self.finish(&format!("conf.d/{name}"));
        }
        let includes_listener = self.site.listeners() > ports_before;
        self.line("allow_anonymous true");
        self.finish("conf.d/z.conf.off");

        // Started by root, Mosquitto would otherwise become a user who cannot read the files.
        self.line("user root");
        self.line("set_tcp_nodelay true");
        if self.is_per_listener || self.chance(30) {
            self.line(&format!("per_listener_settings {}", self.is_per_listener));
        }
        let owner = self.body();
        self.line("include_dir conf.d");
        // Otherwise Mosquitto would write to memory that it may have freed.
        let may_go_on = owner == Owner::DefaultListener && !self.has_default_listener;
        if (may_go_on || !includes_listener) && self.chance(40) {
            self.security(owner);
        }
        if self.site.listeners() == 0 || self.chance(30) {
            self.listener();
        }
        self.place_default_listener(100);
        self.finish("m.conf");
    }

    /// Returns the listener that is current at its end.
    fn body(&mut self) -> Owner {
        let mut owner = Owner::DefaultListener;
        if self.place_default_listener(60) {
            self.settings(owner);
        } else if self.chance(30) {
            self.security(owner);
        }
        for _ in 0..self.rng.choice([0, 1, 1, 2]).unwrap() {
            owner = self.listener();
        }
        if self.chance(20) {
            let extra = self.rng.choice(BROKER_EXTRAS).unwrap();
            self.once(Owner::Broker, extra, "");
        }
        owner
    }

    fn listener(&mut self) -> Owner {
        let port = self.site.add_port();
        self.line(&format!("listener {port} 127.0.0.1"));
        self.place_default_listener(15);
        self.settings(Owner::Listener(port));
        Owner::Listener(port)
    }

    fn place_default_listener(&mut self, percent: u8) -> bool {
        let is_here = self.chance(percent);
        let lines = self.default_listener.take_if(|_| is_here);
        lines.inspect(|lines| self.line(lines)).is_some()
    }

    fn settings(&mut self, owner: Owner) {
        self.security(owner);
        if self.chance(30) {
            self.line("certfile cert.pem\nkeyfile key.pem\ncafile ca.pem");
            for (percent, line) in [
                (75, "require_certificate true"),
                (10, "require_certificate false"),
                (50, "crlfile crl.pem"),
                (45, "use_identity_as_username true"),
                (15, "use_username_as_clientid true"),
                (5, "use_subject_as_username true"),
            ] {
                if self.chance(percent) {
                    self.line(line);
                }
            }
        }
        if self.chance(20) {
            let extra = self.rng.choice(LISTENER_EXTRAS).unwrap();
            self.line(extra);
        }
        if owner != Owner::DefaultListener && self.chance(3) {
            self.line("mount_point $home/");
        }
    }

    fn security(&mut self, listener: Owner) {
        let owner = if self.is_per_listener { listener } else { Owner::Broker };
        for percent in [65, 10] {
            if self.chance(percent) {
                let is_allowed = self.chance(70);
                self.line(&format!("allow_anonymous {is_allowed}"));
            }
        }
        if self.chance(50) {
            let file = self.rng.choice(["acl0", "acl1"]).unwrap();
            self.once(owner, "acl_file", file);
        }
        if owner == Owner::DefaultListener && !self.has_default_listener {
            return;
        }
        if self.chance(50) {
            let file = self.rng.choice(["passwd0", "passwd1"]).unwrap();
            self.once(owner, "password_file", file);
        }
        if self.chance(3) {
            self.line("allow_zero_length_clientid false");
        }
        if self.chance(5) {
            self.once(owner, "auto_id_prefix", "dev-");
        }
    }

    fn once(&mut self, owner: Owner, name: &'static str, value: &str) {
        if self.written.insert((owner, name)) {
            self.line(format!("{name} {value}").trim_end());
        }
    }

    fn line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    fn finish(&mut self, name: &str) {
        self.site.write(name, &std::mem::take(&mut self.text));
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }
}
