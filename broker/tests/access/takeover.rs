use keelmq_conformance::wire::Will;

use crate::harness::Stop;
use crate::site::*;

#[tokio::test]
async fn a_refused_connect_has_no_will_and_takes_nothing_over() {
    let broker = setup(&format!("{USERS}auth.allow_anonymous = true"), "").start().await;
    let mut ann = broker.connect(user("ann", "a")).await;
    ann.subscribe("#", 1).await.unwrap();
    for (connect, refusal) in [
        (anonymous("a").login("ann", "wrong"), WRONG_PASSWORD),
        (user("bob", "a"), NOT_AUTHORIZED),
        (anonymous("a"), NOT_AUTHORIZED),
    ] {
        let mut other = knock(&broker.target(), connect.will(Will::new("will", "x").qos(1))).await;
        assert_eq!(other.connack.reason, refusal);
        other.expect_closed().await.unwrap();
    }
    publish(&broker, &["end"]).await;
    assert!(topics_before(&mut ann, "end").await.is_empty());

    assert_eq!(code(&broker, user("ann", "a")).await, 0);
    assert_eq!(farewell(&mut ann).await.0, 0x8E);
}

#[tokio::test]
async fn a_stored_session_is_neither_read_nor_wiped_by_another_user() {
    let mut broker = setup(USERS, "").start().await;
    let mut ann = broker.connect(user("ann", "a").persistent(600)).await;
    ann.subscribe("#", 1).await.unwrap();
    publish(&broker, &["private", "end"]).await;
    broker.restart(Stop::Kill).await;
    for connect in [user("bob", "a"), user("bob", "a").persistent(600)] {
        assert_eq!(code(&broker, connect).await, NOT_AUTHORIZED);
    }
    let mut ann = broker.connect(user("ann", "a").persistent(600)).await;
    assert_eq!(topics_before(&mut ann, "end").await, ["private"]);
}

#[tokio::test]
async fn another_user_who_keeps_trying_does_not_shut_out_the_owner() {
    let broker = setup(USERS, "").start().await;
    let owner = async || broker.connect(user("ann", "a").persistent(600)).await.disconnect().await;
    owner().await.unwrap();
    for _ in 0..50 {
        let (refusal, visit) = tokio::join!(code(&broker, user("bob", "a")), owner());
        assert_eq!((refusal, visit.is_ok()), (NOT_AUTHORIZED, true));
    }
}

#[tokio::test]
async fn where_it_is_allowed_the_session_takes_on_the_rights_of_its_new_user() {
    let toml = format!("{USERS_AND_ACL}auth.allow_takeover_across_users = true");
    let broker = setup(&toml, "pattern read %u/#\npattern read end").start().await;
    let mut ann = broker.connect(user("ann", "a").persistent(600)).await;
    ann.subscribe("$share/g/#", 1).await.unwrap();
    publish(&broker, &["ann/1"]).await;
    ann.expect_publish().await.unwrap();

    let bob = broker.connect(user("bob", "a").persistent(600)).await;
    assert!(bob.connack.session_present);
    assert_eq!(farewell(&mut ann).await.0, 0x8E);
    bob.disconnect().await.unwrap();
    publish(&broker, &["ann/2", "bob/1", "end"]).await;
    let mut bob = broker.connect(user("bob", "a").persistent(600)).await;
    assert_eq!(topics_before(&mut bob, "end").await, ["bob/1"]);
    await_denied(&broker, 2).await;
}
