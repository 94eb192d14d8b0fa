use keelmq::{Authenticator, Broker, Config, Verdict};
use keelmq_conformance::wire::Publish;

use crate::site::*;

#[tokio::test]
async fn a_program_supplies_its_own_check_and_reloads() {
    let setup = setup(USERS_AND_ACL, "pattern %u");
    let mut config = Config::load(Some(&setup.path("keelmq.toml"))).unwrap();
    config.auth.authenticator = Some(Authenticator::new(|credentials| async move {
        tokio::task::yield_now().await;
        match (&*credentials.client_id, credentials.password.as_deref()) {
            (_, Some(b"badge 7")) => Verdict::Accept { user: "seven".into() },
            ("banned", _) => Verdict::Refuse,
            _ => Verdict::Pass,
        }
    }));
    let mut broker = Broker::start(config.clone()).unwrap();
    let target = setup.url(0).parse().unwrap();
    for (connect, expected) in [
        (user("ann", "a"), 0),
        (user("ann", "banned"), WRONG_PASSWORD),
        (anonymous(""), NOT_AUTHORIZED),
    ] {
        assert_eq!(knock(&target, connect).await.connack.reason, expected);
    }
    let mut seven = knock(&target, anonymous("").login("any", "badge 7")).await;
    seven.publish(Publish::new("seven", "").qos(1)).await.unwrap();

    setup.write("acl", "");
    config.storage.shards = 3;
    assert_eq!(broker.reload(config).unwrap().needs_restart, ["storage.shards"]);
    let denied = seven.try_publish(Publish::new("seven", "").qos(1)).await;
    assert_eq!(denied.unwrap(), NOT_AUTHORIZED);
}
