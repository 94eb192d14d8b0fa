//! One ACL file must mean the same here and in the real Mosquitto, for ordinary client ids.

use std::process::Stdio;

use keelmq_conformance::target::Target;
use keelmq_conformance::wire::{Connect, Publish};

use crate::harness::{Setup, command, eventually, reserve_port};
use crate::site::*;

const ACL: &str = "\
topic read public/#
topic write inbox/anonymous
pattern deny home/%u/locked
pattern home/%u/#
pattern write status/%c
pattern read all/+
pattern read $app/%c
pattern read id-%c-%u/100%
pattern deny shared/secret

user ann
topic shared/#
topic deny shared/closed/#
topic read a b/+
topic read end

user two words
topic read #
topic deny all/b
topic write $app/#

user ann
topic write +/drop
topic home/%u/literal

user a+
topic public/+

user root
topic #
topic $app/#
topic $SYS/#

pattern read end
user a+
topic read end
";

const TOPICS: &str = "public,public/x,public/x/y,inbox/anonymous,home/ann,home/ann/x,home/ann/locked,\
    home/bob/x,home/bob/locked,home/two words/x,home//x,home/%u/literal,home/%u/x,status/c1,status/c2,\
    all/a,all/b,all/,all,$app/c1,$app/drop,id-c1-ann/100%,id-c1-/100%,shared,shared/secret,\
    shared/closed,shared/closed/x,sharedx,a b/c,a b,x/drop,/drop,$SYS/x,$SYS/broker/connection/c1/state";

/// The topics that `connect` may publish to, and those that reach it.
async fn rights(target: &Target, connect: Connect) -> (Vec<&'static str>, Vec<String>) {
    let mut client = knock(target, connect).await;
    let mut writable = Vec::new();
    for topic in TOPICS.split(',') {
        let code = client.try_publish(Publish::new(topic, "").qos(1)).await.unwrap();
        writable.extend((code != NOT_AUTHORIZED).then_some(topic));
    }
    for filter in ["#", "$app/#"] {
        client.subscribe(filter, 0).await.unwrap();
    }
    let mut root = knock(target, user("root", "publisher")).await;
    for topic in TOPICS.split(',').chain(["end"]) {
        root.try_publish(Publish::new(topic, "").qos(1)).await.unwrap();
    }
    let readable = topics_before(&mut client, "end").await;
    client.disconnect().await.unwrap();
    (writable, readable)
}

#[tokio::test]
async fn every_client_has_the_rights_that_mosquitto_gives_it() {
    let setup = Setup::new(&format!("{USERS_AND_ACL}auth.allow_anonymous = true"));
    write_users(&setup.path("passwd"), &["ann", "bob", "two words", "a+", "root"]);
    setup.write("acl", ACL);
    let (_port, address) = reserve_port();
    let settings =
        "allow_anonymous true\nuser root\nset_tcp_nodelay true\npassword_file passwd\nacl_file acl";
    setup.write("mosquitto.conf", format!("listener {} 127.0.0.1\n{settings}\n", address.port()));
    let mut mosquitto = tokio::process::Command::from(command("mosquitto"));
    mosquitto.args(["-c", "mosquitto.conf"]).current_dir(setup.path("")).stderr(Stdio::null());
    let _mosquitto = mosquitto.kill_on_drop(true).spawn().unwrap();
    eventually("Mosquitto", async || tokio::net::TcpStream::connect(address).await).await;
    let (theirs, broker) = (format!("mqtt://{address}").parse().unwrap(), setup.start().await);

    let mut distinct = Vec::new();
    for connect in [
        anonymous("c1"),
        user("ann", "c1"),
        user("ann", "c+"),
        user("bob", "c2"),
        user("two words", "c1"),
        user("two words", "#"),
        user("a+", "c1"),
        user("root", "c1"),
    ] {
        let expected = rights(&theirs, connect.clone()).await;
        let who = (connect.username.clone(), connect.client_id.clone());
        assert_eq!(rights(&broker.target(), connect).await, expected, "{who:?}");
        assert!(!distinct.contains(&expected), "{who:?} shows nothing new");
        distinct.push(expected);
    }
}
