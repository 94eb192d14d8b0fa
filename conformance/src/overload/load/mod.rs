//! The ways to burden a broker, by name.

mod context;
pub mod crowd;
mod dialer;
mod fanout;
mod floods;
mod hoards;
mod large;
mod logins;
mod matching;
mod readers;
mod unfinished;

use futures_util::future::LocalBoxFuture;

use self::context::Load;
use super::report::LoadReport;
use super::{Phase, Preparing, Result, RunState};

#[derive(Debug)]
pub struct Kind {
    pub name: &'static str,
    /// At a scale of 1. `about` begins with what it counts.
    pub count: usize,
    about: &'static str,
    run: for<'a> fn(&'a Load<'a>) -> LocalBoxFuture<'a, Result<()>>,
}

macro_rules! kinds {
    ($($name:literal $run:path, $count:literal $about:literal;)*) => {
        [$(Kind { name: $name, count: $count, about: $about, run: |load| Box::pin($run(load)) }),*]
    };
}

/// Together they hold about 16,000 connections, so a limit of 20,000 open files is enough.
pub static MISBEHAVIOURS: &[Kind] = &kinds! {
    "uploads" unfinished::uploads, 150 "uploads stall near the end of 16 MiB";
    "connects" unfinished::connects, 1_000 "CONNECTs of nearly 1 MiB lack their last byte";
    "trickles" unfinished::trickles, 500 "CONNECTs arrive at one byte a second";
    "silent" unfinished::silent, 1_000 "sockets send nothing";
    "idle-http" unfinished::idle_http, 64 "HTTP connections send nothing, or half a request";
    "garbage" unfinished::garbage, 20 "clients send random bytes, before or after CONNECT";
    "stalled-qos0" readers::stalled_qos0, 100 "subscribers read none of 22 MB at QoS 0";
    "stalled-qos1" readers::stalled_qos1, 100 "subscribers read none of 22 MB at QoS 1";
    "no-acks" readers::no_acks, 100 "subscribers to 22 MB read, and never acknowledge";
    "large-publish" large::publish, 256 "offline sessions get a message of 16 MiB";
    "large-retained" large::retained, 50 "new persistent subscribers read a retained 16 MiB";
    "wills" large::wills, 2_000 "clients hold a will of 60 KiB, and then all vanish";
    "aliases" large::aliases, 200 "clients give each topic alias a topic of 60 KiB";
    "flood-qos0" floods::qos0, 1_000_000 "messages at a time go to a stalled subscriber";
    "flood-qos1" floods::qos1, 100_000 "messages at a time go to an offline session";
    "abandoned" fanout::abandoned, 30_000 "offline sessions get 100 broadcasts at a time";
    "broadcast" fanout::broadcast, 3_000 "connected subscribers get 10 broadcasts at a time";
    "group" fanout::group, 5_000 "connected members of a shared group take jobs";
    "huge-subscribe" matching::huge_subscribe, 10_000 "filters in one SUBSCRIBE, whose session ends";
    "overlaps" matching::overlaps, 8_000 "different filters all match each message";
    "retained-scans" matching::retained_scans, 1_000_000 "retained topics, of which a/+/b matches 10";
    "fleet" logins::fleet, 2_000 "devices with passwords return, and retry after 5 s";
    "wrong-passwords" logins::wrong_passwords, 500 "devices loop on a wrong password";
    "id-fight" logins::id_fight, 1 "pairs of devices fight over a client id";
    "churn" logins::churn, 50 "clients connect, subscribe and vanish, again and again";
    "hoard-sessions" hoards::sessions, 300_000 "persistent sessions are left behind";
    "hoard-filters" hoards::filters, 1_000_000 "subscriptions are left behind";
    "hoard-retained" hoards::retained, 300_000 "retained topics of 1 KiB are left behind";
    "hoard-delayed" hoards::delayed, 300_000 "messages of 1 KiB are delayed by a day";
};

static ONLY_BY_NAME: &[Kind] = &kinds! {
    "crowd" crowd::hold, 100_000 "well-behaved clients ping and get broadcasts; only if named";
};

fn all() -> impl Iterator<Item = &'static Kind> {
    MISBEHAVIOURS.iter().chain(ONLY_BY_NAME)
}

pub fn help() -> String {
    let line = |kind: &Kind| format!("\n  {:16}{:>8} {}", kind.name, kind.count, kind.about);
    format!("Loads, with their counts at a scale of 1:{}", String::from_iter(all().map(line)))
}

impl Kind {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        all().find(|kind| kind.name == name).ok_or("no load has that name; see --help".into())
    }
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub kind: &'static Kind,
    pub count: usize,
}

impl Choice {
    /// Those that it needs in the password file.
    pub fn users(&self) -> impl Iterator<Item = String> {
        (0..logins::users(self)).map(|index| self.id(index))
    }

    /// A client id or user name that no other load has.
    fn id(&self, index: usize) -> String {
        format!("{}-{index}", self.kind.name)
    }
}

/// A load puts up with being refused or dropped while it misbehaves. If it cannot even set itself
/// up, the run fails, since it would prove less than it claims.
pub async fn run(choice: Choice, state: &RunState, preparing: Preparing) -> LoadReport {
    let Choice { kind, count } = choice;
    let load = Load::new(choice, state, preparing);
    tokio::select! {
        result = (kind.run)(&load) => state.require(kind.name, result).unwrap_or_default(),
        () = state.reached(Phase::End) => {}
    }
    LoadReport { name: kind.name, count, figures: load.figures() }
}
