//! Whom an imported session belongs to.

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Version};

use crate::harness::{Broker, Setup, each, expect_numbers, message, persistent};
use crate::recorded::{recorded, setup};
use crate::source::{NOT_AUTHORIZED, STORING, Source, import, write_passwords};

fn as_user(user: &str, id: &str) -> Connect {
    persistent(Version::V5, id).login(user, user)
}

async fn code(broker: &Broker, connect: Connect) -> u8 {
    let mut client = Client::open(&broker.target(), Version::V5).await.unwrap();
    client.handshake(connect).await.unwrap().reason
}

#[tokio::test]
async fn another_user_cannot_take_an_imported_session() {
    let setup = setup();
    import(&setup, &recorded("2.1.2.db"), &[]).await.unwrap();
    let broker = setup.start().await;
    assert_eq!(code(&broker, as_user("bob", "v3")).await, NOT_AUTHORIZED);
    expect_numbers(&mut broker.connect(as_user("ann", "v3")).await, 0..31).await;
}

#[tokio::test]
async fn a_session_of_unknown_owner_goes_to_the_first_who_resumes_it_and_keeps_to_their_acl() {
    let mut setup = setup();
    setup.configure("auth.password_file = 'passwd'\nauth.acl_file = 'acl'");
    setup.write("acl", "user ann\ntopic read a/late\ntopic read a/new\nuser bob\ntopic #");
    let said = import(&setup, &recorded("1.6.9.db"), &[]).await.unwrap();
    assert!(said.warnings[0].starts_with("the owner of a session is unknown"), "{said:?}");
    let broker = setup.start().await;
    broker.connect(as_user("bob", "")).await.publish(message("a/new", 1, 31)).await.unwrap();
    let mut ann = broker.connect(as_user("ann", "v3")).await;
    let mut got = ann.receive_many(2).await.unwrap();
    got.sort_by_key(|it| it.topic.clone());
    assert_eq!([&got[0].topic, &got[1].topic], ["a/late", "a/new"]);
    ann.disconnect().await.unwrap();
    assert_eq!(code(&broker, as_user("bob", "v3")).await, NOT_AUTHORIZED);
}

#[tokio::test]
async fn a_name_that_its_listener_does_not_check_owns_nothing() {
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(as_user("made-up", "pump"), "t", 1).await;
    source.connect(Connect::new(Version::V5, "")).await.publish(message("t", 1, 0)).await.unwrap();
    let file = source.stop().await;
    // On its own port the name is not checked. On another port, the two listeners disagree.
    let own_port = format!("bind = '{}'", source.address);
    for (bind, warnings) in [(&*own_port, 0), ("", 1)] {
        let setup = Setup::new(&format!(
            "[[listeners]]\n{bind}\n[[listeners]]\nauth.password_file = 'passwd'"
        ));
        write_passwords(&setup.path("passwd"));
        assert_eq!(import(&setup, &file, &[]).await.unwrap().warnings.len(), warnings);
        let broker = setup.start().await;
        expect_numbers(&mut broker.connect(as_user("made-up", "pump")).await, 0..1).await;
    }
}

#[tokio::test]
async fn a_session_keeps_the_acl_of_its_listener_while_it_is_away() {
    let mut source = Source::start(STORING).await;
    source.subscribe_and_leave(persistent(Version::V5, "pump"), "#", 1).await;
    let file = source.stop().await;
    let setup = Setup::new("[[listeners]]\nauth.acl_file = 'acl'");
    setup.write("acl", "topic write #\ntopic read open");
    import(&setup, &file, &[]).await.unwrap();
    let broker = setup.start().await;
    broker.publish([message("secret", 1, 0), message("open", 1, 1)]).await;
    assert_eq!(broker.session("pump").await.unwrap().queued, 1);
}

/// Mosquitto up to 2.0.15 stores leftovers of another session's name for a session that has none.
#[test]
fn sessions_with_and_without_a_name_resume_in_any_order() {
    const USERS: [&str; 9] = ["ann", "", "", "", "bob", "", "bob", "bob", ""];
    each([false, true], async |has_restarted| {
        let mut source = Source::start(STORING).await;
        let connects = USERS.iter().enumerate().map(|(number, user)| match *user {
            "" => persistent(Version::V5, &format!("device-{number}")),
            user => as_user(user, &format!("device-{number}")),
        });
        for connect in connects.clone() {
            source.subscribe_and_leave(connect, "t", 1).await;
        }
        if has_restarted {
            source.stop().await;
            source.run("mosquitto").await;
        }
        source
            .connect(Connect::new(Version::V5, ""))
            .await
            .publish(message("t", 1, 0))
            .await
            .unwrap();
        let setup = Setup::new("auth.password_file = 'passwd'\nauth.allow_anonymous = true");
        write_passwords(&setup.path("passwd"));
        import(&setup, &source.stop().await, &[]).await.unwrap();

        let broker = setup.start().await;
        if !has_restarted {
            for (thief, id) in [("bob", "device-0"), ("ann", "device-1"), ("ann", "device-7")] {
                assert_eq!(code(&broker, as_user(thief, id)).await, NOT_AUTHORIZED, "{id}");
            }
        }
        for connect in connects {
            expect_numbers(&mut broker.connect(connect).await, 0..1).await;
        }
    });
}
