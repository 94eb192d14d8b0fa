//! Certificates, authorities and revocation lists that change under a running broker.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use keelmq_conformance::client::Client;
use keelmq_conformance::target::{Options, Target};
use keelmq_conformance::wire::{Connect, Version};
use rustix::process::Signal;

use crate::harness::{Authority, Broker, Setup, each, eventually};
use crate::site::{connect, enter, mutual};

fn link(setup: &Setup, name: &str, target: &Path) {
    symlink(target, setup.path("link")).unwrap();
    fs::rename(setup.path("link"), setup.path(name)).unwrap();
}

async fn gets_in(broker: &Broker, options: &Options) {
    eventually("the new files to count", async || enter(broker, options).await).await;
}

async fn expect_dismissed(client: &mut Client, words: &str) {
    let farewell = client.expect_closed().await.unwrap().unwrap();
    assert_eq!(farewell.code, 0x87);
    assert!(farewell.properties.reason_string().unwrap().contains(words), "{farewell:?}");
}

#[tokio::test]
async fn a_renewal_is_picked_up_and_a_mismatched_pair_keeps_the_old_one() {
    // The authority that a client has to trust shows which certificate is served.
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (first, second) = (old.server(), new.server());
    let setup = Setup::new("[[listeners]]\ntls = { cert = 'cert.pem', key = 'key.pem' }");
    link(&setup, "cert.pem", &first.cert);
    link(&setup, "key.pem", &first.key);
    let broker = setup.start().await;
    let mut established = enter(&broker, &old.options(None)).await.unwrap();

    link(&broker.setup, "cert.pem", &second.cert);
    broker.logged(&["WARN", "keeping the old", "not the key of"]).await;
    enter(&broker, &old.options(None)).await.unwrap();

    link(&broker.setup, "key.pem", &second.key);
    gets_in(&broker, &new.options(None)).await;
    assert!(enter(&broker, &old.options(None)).await.is_err());
    established.ping().await.unwrap();

    // Written over in place, this time.
    fs::write(&second.cert, fs::read(&first.cert).unwrap()).unwrap();
    fs::write(&second.key, fs::read(&first.key).unwrap()).unwrap();
    gets_in(&broker, &old.options(None)).await;
}

#[tokio::test]
async fn after_a_swap_of_the_client_ca_only_its_certificates_get_in() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (veteran, recruit) = (old.client("veteran"), new.client("recruit"));
    let broker = mutual(&old, "").start().await;
    // One target throughout, so that it would resume its session if it could.
    let target = Target::new(&broker.setup.url(0), &old.options(Some(&veteran))).unwrap();
    let mut established = connect(&target, Connect::new(Version::V5, "a")).await.unwrap();
    assert!(enter(&broker, &old.options(Some(&recruit))).await.is_err());

    broker.setup.write("ca.pem", fs::read(new.cert()).unwrap());
    gets_in(&broker, &old.options(Some(&recruit))).await;
    assert!(connect(&target, Connect::new(Version::V5, "b")).await.is_err());
    expect_dismissed(&mut established, "has left tls.client_ca").await;
}

#[tokio::test]
async fn a_revocation_counts_even_while_the_listeners_own_pair_is_broken() {
    let authority = Authority::new("site");
    let (lost, kept) = (authority.client("lost"), authority.client("kept"));
    let setup = mutual(&authority, "tls.crl = 'crl.pem'");
    setup.write("crl.pem", authority.crl(&[]));
    let broker = setup.start().await;
    enter(&broker, &authority.options(Some(&lost))).await.unwrap();

    fs::remove_file(authority.path("2.key")).unwrap();
    broker.logged(&["WARN", "keeping the old", "tls.key"]).await;
    broker.setup.write("crl.pem", authority.crl(&[&lost]));
    broker.logged(&["reloaded", "crl"]).await;
    assert!(enter(&broker, &authority.options(Some(&lost))).await.is_err());
    enter(&broker, &authority.options(Some(&kept))).await.unwrap();

    broker.setup.write("crl.pem", "");
    broker.logged(&["WARN", "keeping the old", "tls.crl"]).await;
    assert!(enter(&broker, &authority.options(Some(&lost))).await.is_err());
    assert_eq!(broker.lines_with(&["keeping the old", "tls.key"]).len(), 1);
}

#[tokio::test]
async fn a_reload_disconnects_a_revoked_client_and_one_that_has_only_shaken_hands() {
    let authority = Authority::new("site");
    let (lost, kept) = (authority.client("lost"), authority.client("kept"));
    let setup = mutual(&authority, "tls.crl = 'crl.pem'\n[limits]\nconnect_timeout = '1h'");
    setup.write("crl.pem", authority.crl(&[]));
    let mut broker = setup.start().await;
    let thief = Target::new(&broker.setup.url(0), &authority.options(Some(&lost))).unwrap();
    let mut lurking = Client::open(&thief, Version::V5).await.unwrap();
    let mut connected = connect(&thief, Connect::new(Version::V5, "a")).await.unwrap();
    let mut honest = enter(&broker, &authority.options(Some(&kept))).await.unwrap();

    broker.setup.write("crl.pem", authority.crl(&[&lost]));
    broker.signal(Signal::HUP);
    expect_dismissed(&mut connected, "revoked").await;
    broker.logged(&["reloaded the config"]).await;
    assert_eq!(lurking.handshake(Connect::new(Version::V5, "b")).await.unwrap().reason, 0x87);
    honest.ping().await.unwrap();
}

#[test]
fn the_newest_list_counts_without_a_signal_wherever_it_is_in_the_file() {
    each([false, true], async |is_newest_first| {
        let authority = Authority::new("site");
        let (lost, kept) = (authority.client("lost"), authority.client("kept"));
        let (setup, mut lists) = (mutual(&authority, "tls.crl = 'crl.pem'"), Vec::new());
        let mut add = |setup: &Setup, revoked: &[_]| {
            lists.insert(if is_newest_first { 0 } else { lists.len() }, authority.crl(revoked));
            setup.write("crl.pem", lists.concat());
        };
        add(&setup, &[]);
        let mut broker = setup.start().await;
        let thief = authority.options(Some(&lost));
        let mut connected = enter(&broker, &thief).await.unwrap();
        let mut honest = enter(&broker, &authority.options(Some(&kept))).await.unwrap();
        // A reload makes the listener anew, which must still reach the clients of the old one.
        broker.signal(Signal::HUP);
        broker.logged(&["reloaded the config"]).await;

        add(&broker.setup, &[&lost]);
        expect_dismissed(&mut connected, "revoked").await;
        assert!(enter(&broker, &thief).await.is_err());
        add(&broker.setup, &[]);
        gets_in(&broker, &thief).await;
        honest.ping().await.unwrap();
    });
}

#[tokio::test]
async fn two_lists_both_count_if_neither_is_clearly_newer() {
    let authority = Authority::new("site");
    let clients = ["one", "two", "kept"].map(|name| authority.client(name));
    let setup = mutual(&authority, "tls.crl = 'crl.pem'");
    let list = |revoked, number, issued| {
        authority.crl(&[revoked]);
        fs::write(authority.path("number"), number).unwrap();
        authority.openssl("ca -config ca.cnf -gencrl -out crl.pem -crl_lastupdate", &[issued]);
        fs::read(authority.path("crl.pem")).unwrap()
    };
    let lists =
        [list(&clients[0], "09", "200101000000Z"), list(&clients[1], "01", "210101000000Z")];
    setup.write("crl.pem", lists.concat());
    let broker = setup.start().await;
    for (client, is_admitted) in clients.iter().zip([false, false, true]) {
        assert_eq!(enter(&broker, &authority.options(Some(client))).await.is_ok(), is_admitted);
    }
}

#[tokio::test]
async fn a_revocation_reaches_a_device_and_an_intermediate_that_client_ca_itself_holds() {
    let root = Authority::new("root");
    let [branch, device] = [("branch", "TRUE"), ("device", "FALSE")].map(|(name, ca)| {
        Authority::with(name, Some(&root), &[&format!("basicConstraints=CA:{ca}")])
    });
    let setup = mutual(&root, "tls.crl = 'crl.pem'");
    setup
        .write("ca.pem", [&root, &branch, &device].map(|it| fs::read(it.cert()).unwrap()).concat());
    setup.write("crl.pem", [root.crl(&[]), branch.crl(&[])].concat());
    let broker = setup.start().await;
    let mut clients = Vec::new();
    for issued in [branch.client("below"), device.own()] {
        let options = root.options(Some(&issued));
        clients.push((enter(&broker, &options).await.unwrap(), options));
    }
    let lists = [root.crl(&[&branch.own(), &device.own()]), branch.crl(&[])];
    broker.setup.write("crl.pem", lists.concat());
    for (mut client, options) in clients {
        expect_dismissed(&mut client, "revoked").await;
        assert!(enter(&broker, &options).await.is_err());
    }
}

#[tokio::test]
async fn a_broken_crl_does_not_keep_an_authority_in() {
    let (site, other) = (Authority::new("site"), Authority::new("other"));
    let setup = mutual(&site, "tls.crl = 'crl.pem'");
    setup.write("crl.pem", site.crl(&[]));
    let broker = setup.start().await;
    let mut client = enter(&broker, &site.options(Some(&site.client("a")))).await.unwrap();
    broker.setup.write("crl.pem", "");
    broker.setup.write("ca.pem", fs::read(other.cert()).unwrap());
    expect_dismissed(&mut client, "has left tls.client_ca").await;
}
