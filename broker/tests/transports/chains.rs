//! Intermediates that are in other files, their revocation lists, and folders of certificates.

use std::fs;

use crate::harness::{Authority, Broker, Issued, Key, Setup, each, eventually};
use crate::site::{enter, gets_in, mutual, reload, run};

const CA: &[&str] = &["basicConstraints=critical,CA:TRUE", "keyUsage=keyCertSign,cRLSign"];

fn pem(authority: &Authority) -> Vec<u8> {
    fs::read(authority.cert()).unwrap()
}

/// The certificates that the first listener sends.
async fn served(broker: &Broker) -> Vec<String> {
    let words = format!("s_client -showcerts -connect {}", broker.setup.address(0));
    let account = String::from_utf8(run("openssl", &words, &[]).await.stdout).unwrap();
    let ends = account.split_inclusive("-----END CERTIFICATE-----\n");
    ends.filter_map(|it| Some(it[it.find("-----BEGIN CERTIFICATE")?..].to_owned())).collect()
}

#[test]
fn only_the_missing_intermediates_are_sent_and_in_order() {
    each([("all.pem", false), ("all.pem", true), ("folder", false)], async |(chain, has_lower)| {
        let root = Authority::new("root");
        let upper = Authority::with("upper", Some(&root), CA);
        let lower = Authority::with("lower", Some(&upper), CA);
        let (namesake, unrelated) =
            (Authority::with("lower", Some(&upper), CA), Authority::with("other", Some(&root), CA));
        let current = pem(&upper);
        upper.redate(-3 * 86_400);
        let offered = [
            current.clone(),
            pem(&root),
            pem(&lower),
            pem(&namesake),
            pem(&unrelated),
            pem(&upper),
        ];

        let server = lower.server();
        let expected = [fs::read(&server.cert).unwrap(), pem(&lower), current];
        let server = if has_lower { server.followed_by(&[&lower]) } else { server };
        let setup = Setup::new(&format!("[[listeners]]\n{}tls.chain = '{chain}'", server.toml()));
        setup.write("all.pem", offered.concat());
        fs::create_dir(setup.path("folder")).unwrap();
        for (number, text) in offered.iter().enumerate() {
            setup.write(&format!("folder/{number}.crt"), text);
        }
        let broker = setup.start().await;
        assert_eq!(served(&broker).await, expected.map(|it| String::from_utf8(it).unwrap()));
        enter(&broker, &root.options(None)).await.unwrap();
    });
}

#[tokio::test]
async fn a_client_that_lacks_an_intermediate_is_explained_until_the_chain_has_it() {
    let root = Authority::new("root");
    let branch = Authority::with("branch", Some(&root), CA);
    let setup = Setup::new(&format!("[[listeners]]\n{}tls.chain = 'ca'", branch.server().toml()));
    fs::create_dir(setup.path("ca")).unwrap();
    let broker = setup.start().await;
    eventually("the client's alert", async || {
        assert!(enter(&broker, &root.options(None)).await.is_err());
        broker.lines_with(&["WARN", "an intermediate is missing (tls.chain)"]).pop().ok_or(())
    })
    .await;
    broker.setup.write("ca/branch.pem", pem(&branch));
    eventually("the new chain", async || enter(&broker, &root.options(None)).await).await;
}

#[test]
fn a_list_from_the_intermediate_alone_decides_about_its_clients() {
    each([(true, false), (false, true), (true, true)], async |(is_trusted, is_presented)| {
        let root = Authority::new("root");
        let branch = Authority::with("branch", Some(&root), CA);
        let [good, lost] = ["good", "lost"].map(|name| branch.client(name));
        let list = branch.crl(&[&lost]);
        let [good, lost] =
            [good, lost].map(|it| if is_presented { it.followed_by(&[&branch]) } else { it });
        let setup = mutual(&root, "tls.crl = 'crl.pem'");
        setup
            .write("ca.pem", [pem(&root), if is_trusted { pem(&branch) } else { vec![] }].concat());
        setup.write("crl.pem", &list);
        let broker = setup.start().await;
        let present = async |issued: &Issued| enter(&broker, &root.options(Some(issued))).await;
        let mut connected = present(&good).await.unwrap();
        assert!(present(&lost).await.is_err());
        broker.logged(&["WARN", "is revoked", "CN=lost"]).await;
        assert!(present(&root.client("direct")).await.is_err());
        broker.logged(&["WARN", "without a list", "its issuer is CN=root"]).await;

        broker.setup.write("crl.pem", [list, root.crl(&[&branch.own()])].concat());
        assert_eq!(connected.expect_closed().await.unwrap().unwrap().code, 0x87);
        assert!(present(&good).await.is_err());
    });
}

#[tokio::test]
async fn a_version_1_list_revokes_and_must_be_signed_by_the_issuer() {
    let (site, impostor) = (Authority::new("site"), Authority::new("site"));
    let [good, lost] = ["good", "lost"].map(|name| site.issue(name, Key::EcPkcs8, &[]));
    let list = |authority: &Authority, revoked: &[_]| {
        authority.crl(revoked);
        fs::write(authority.path("v1.cnf"), "[it]\ndatabase=index\ndefault_md=sha256\n").unwrap();
        let flags = "-config v1.cnf -name it -cert ca.pem -keyfile ca.key -crldays 1 -out v1.crl";
        authority.openssl(&format!("ca -gencrl {flags}"), &[]);
        assert!(authority.openssl("crl -text -in v1.crl", &[]).contains("Version 1 "));
        fs::read(authority.path("v1.crl")).unwrap()
    };
    let setup = mutual(&site, "tls.crl = 'crl.pem'");
    setup.write("crl.pem", list(&site, &[&lost]));
    let broker = setup.start().await;
    assert!(gets_in(&broker, "-tls1_3", &good).await);
    assert!(!gets_in(&broker, "-tls1_3", &lost).await);
    broker.logged(&["WARN", "is revoked"]).await;

    broker.setup.write("crl.pem", list(&impostor, &[]));
    broker.logged(&["reloaded", "crl"]).await;
    assert!(!gets_in(&broker, "-tls1_3", &lost).await);
    broker.logged(&["WARN", "cannot be verified with its key"]).await;
}

#[tokio::test]
async fn a_folder_of_authorities_is_watched_and_goes_by_its_hashed_names_if_it_has_any() {
    let (first, second) = (Authority::new("first"), Authority::new("second"));
    let [one, two] = [&first, &second].map(|it| first.options(Some(&it.client("device"))));
    let setup =
        Setup::new(&format!("[[listeners]]\n{}tls.client_ca = 'ca'", first.server().toml()));
    let folder = setup.path("ca");
    fs::create_dir(&folder).unwrap();
    setup.write("ca/key.pem", fs::read(first.own().key).unwrap());
    setup.write("ca/second.pem.old", pem(&second));
    assert!(setup.refusal().await.contains("the folder holds no certificate"));

    setup.write("ca/site.pem", pem(&first));
    let mut broker = setup.start().await;
    let mut connected = enter(&broker, &one).await.unwrap();
    assert!(enter(&broker, &two).await.is_err());
    // In place, which does not touch the folder.
    fs::write(folder.join("site.pem"), pem(&second)).unwrap();
    assert_eq!(connected.expect_closed().await.unwrap().unwrap().code, 0x87);
    eventually("the new authority", async || enter(&broker, &two).await).await;

    fs::remove_file(folder.join("key.pem")).unwrap();
    first.openssl("rehash", &[folder.to_str().unwrap()]);
    broker.setup.write("ca/unhashed.pem", pem(&first));
    reload(&mut broker).await;
    enter(&broker, &two).await.unwrap();
    assert!(enter(&broker, &one).await.is_err());
}
