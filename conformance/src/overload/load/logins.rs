//! Clients that log in all at once, in vain, or far too often.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Choice;
use super::context::{Load, SECOND};
use crate::overload::state::{clean, persistent};
use crate::overload::{Result, passwords};
use crate::wire::Connect;

const GIVE_UP_AFTER: Duration = Duration::from_secs(5);
/// How soon a device with a tight loop tries again.
const RETRY: Duration = Duration::from_millis(10);
/// Each logs in once, since a broker may remember a password that it has accepted.
const GOOD_USERS: usize = 10;

pub fn users(choice: &Choice) -> usize {
    match choice.kind.name {
        "fleet" => choice.count,
        "wrong-passwords" => choice.count + GOOD_USERS,
        _ => 0,
    }
}

/// The broker has not seen these passwords since it started, as after a restart.
pub async fn fleet(load: &Load<'_>) -> Result<()> {
    let device = async |index| loop {
        let attempt = timeout(GIVE_UP_AFTER, load.dialer.connect(with_password(load, index))).await;
        if let Some(client) = load.tolerate(attempt.unwrap_or_else(|late| Err(late.into()))) {
            load.add("in", 1);
            return client;
        }
        sleep(SECOND / 10).await;
    };
    load.set("in", 0.0);
    // The clients are returned, so they stay connected until the time is up.
    load.misbehave(async {
        let start = Instant::now();
        let clients = join_all((0..load.count).map(&device)).await;
        load.longest("ms until all were in", start);
        clients
    })
    .await
}

/// The good logins come from the same address as the wrong ones, as from behind one router.
pub async fn wrong_passwords(load: &Load<'_>) -> Result<()> {
    let wrong = async |index| {
        let connect = clean(load.id(index)).login(load.id(index), "wrong");
        load.state.connect(index, connect).await.map(drop)
    };
    let good = async {
        for index in load.count..load.count + GOOD_USERS {
            sleep(load.state.duration / (GOOD_USERS as u32 + 2)).await;
            load.add("good logins begun", 1);
            let login = load.state.connect(index, with_password(load, index));
            let login = load.time("longest good login ms", login).await;
            if load.state.require("a good login beside wrong ones", login).is_some() {
                load.add("good logins done", 1);
            }
        }
    };
    load.misbehave(async { tokio::join!(load.repeat(load.count, 10 * RETRY, wrong), good) }).await
}

pub async fn id_fight(load: &Load<'_>) -> Result<()> {
    let device = async |index: usize| {
        let client = load.dialer.connect(persistent(load.id(index / 2))).await?;
        load.add("connected", 1);
        load.hold(client).await
    };
    load.misbehave(load.repeat(2 * load.count, Duration::from_millis(1), device)).await
}

pub async fn churn(load: &Load<'_>) -> Result<()> {
    let visit = async |_| {
        load.subscriber(clean(""), load.topic(), 1).await?;
        load.add("visits", 1);
        Ok(())
    };
    load.misbehave(load.repeat(load.count, 5 * RETRY, visit)).await
}

fn with_password(load: &Load<'_>, index: usize) -> Connect {
    let user = load.id(index);
    clean(&user).login(&user, passwords::of(&user))
}
