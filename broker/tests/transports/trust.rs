//! A trusted certificate vouches for no more than it says of itself.

use std::fs;
use std::time::{Duration, Instant};

use keelmq_conformance::client::{Client, Error};

use crate::harness::{Authority, Broker, Issued, LOOPBACK_NAMES, each};
use crate::site::{enter, mutual, run};

const CA: &str = "basicConstraints=critical,CA:TRUE";
const NO_CA: &str = "basicConstraints=CA:FALSE";
const DAY_SECS: i64 = 86_400;

/// A broker with a certificate from `site`, whose `client_ca` holds `trusted`.
async fn trusting(site: &Authority, trusted: &[&Authority]) -> Broker {
    let setup = mutual(site, "tls.user_from = 'cn'");
    let pems = Vec::from_iter(trusted.iter().map(|it| fs::read(it.cert()).unwrap()));
    setup.write("ca.pem", pems.concat());
    setup.start().await
}

async fn present(broker: &Broker, site: &Authority, issued: &Issued) -> Result<Client, Error> {
    enter(broker, &site.options(Some(issued))).await
}

/// Certificates that must not vouch for what they sign, and the words that say why.
fn unfit_issuers(site: &Authority, other_side: &str) -> Vec<(Authority, &'static str)> {
    let dated = |days| {
        let authority = Authority::new("dated");
        authority.redate(days * DAY_SECS);
        authority
    };
    vec![
        (Authority::with("self-signed", None, &[NO_CA]), "may not sign others"),
        (Authority::with("device", Some(site), &[NO_CA]), "may not sign others"),
        (Authority::with("silent", None, &["keyUsage=digitalSignature"]), "may not sign others"),
        (Authority::with("lists", None, &[CA, "keyUsage=cRLSign"]), "may not sign others"),
        (Authority::with("one-sided", None, &[CA, other_side]), "extendedKeyUsage"),
        (dated(-3), "authority whose own certificate has expired"),
        (dated(1), "authority whose own certificate is not valid yet"),
    ]
}

#[tokio::test]
async fn what_an_unfit_issuer_signs_does_not_log_in() {
    let site = Authority::new("site");
    for (issuer, cause) in unfit_issuers(&site, "extendedKeyUsage=serverAuth") {
        let broker = trusting(&site, &[&issuer]).await;
        assert!(present(&broker, &site, &issuer.client("admin")).await.is_err(), "{cause}");
        broker.logged(&["WARN", "the client's certificate", cause]).await;
    }
}

#[tokio::test]
async fn neither_a_bridge_nor_the_command_line_trusts_what_an_unfit_issuer_signs() {
    for (issuer, cause) in unfit_issuers(&Authority::new("site"), "extendedKeyUsage=clientAuth") {
        let upstream = Broker::start(&format!("[[listeners]]\n{}", issuer.server().toml())).await;
        let ca = issuer.cert();
        for more in [&[][..], &["--insecure"]] {
            let args = [&["pub", "-t", "t", "-m", "m", "--cafile", ca.to_str().unwrap()], more];
            let said = String::from_utf8(upstream.setup.keelmq(&args.concat()).await.stderr);
            assert!(said.as_ref().unwrap().contains(cause), "{said:?}");
        }
        let (url, topics) = (upstream.setup.url(0), "[{ filter = '#', direction = 'out' }]");
        let bridge = format!("name = 'up'\nurl = '{url}'\ntls.ca_file = {ca:?}\ntopics = {topics}");
        Broker::start(&format!("[[bridges]]\n{bridge}")).await.logged(&[cause]).await;
    }
}

#[test]
fn a_devices_own_certificate_admits_that_device_until_it_expires() {
    each([false, true], async |is_self_signed| {
        let site = Authority::new("site");
        let issuer = Some(&site).filter(|_| !is_self_signed);
        let [device, twin, old] =
            ["pump", "pump", "old"].map(|name| Authority::with(name, issuer, &[NO_CA]));
        old.redate(-3 * DAY_SECS);
        let broker = trusting(&site, &[&device, &old]).await;
        present(&broker, &site, &device.own()).await.unwrap();
        assert!(present(&broker, &site, &twin.own()).await.is_err());
        assert!(present(&broker, &site, &old.own()).await.is_err());
        broker.logged(&["the client's certificate has expired"]).await;
    });
}

#[tokio::test]
async fn a_servers_own_certificate_is_trusted_for_its_names_only() {
    for (names, is_trusted) in [(LOOPBACK_NAMES, true), ("subjectAltName=DNS:other.test", false)] {
        let server = Authority::with("broker", None, &[NO_CA, names]);
        let broker = Broker::start(&format!("[[listeners]]\n{}", server.own().toml())).await;
        let ca = server.cert();
        let args = ["pub", "-t", "t", "-m", "m", "--cafile", ca.to_str().unwrap()];
        assert_eq!(broker.setup.keelmq(&args).await.status.success(), is_trusted);
    }
}

#[tokio::test]
async fn a_chain_is_held_to_the_path_length_of_its_root_and_the_key_usage_of_each_link() {
    let site = Authority::new("site");
    let root = Authority::with("root", None, &["basicConstraints=CA:TRUE,pathlen:1"]);
    let first = Authority::with("first", Some(&root), &[CA]);
    let second = Authority::with("second", Some(&first), &[CA]);
    let unfit = Authority::with("unfit", Some(&root), &[CA, "keyUsage=digitalSignature"]);
    let broker = trusting(&site, &[&root]).await;
    present(&broker, &site, &first.client("a").followed_by(&[&first])).await.unwrap();
    for (issued, cause) in [
        (second.client("b").followed_by(&[&second, &first]), "path length"),
        (unfit.client("c").followed_by(&[&unfit]), "may not sign others"),
    ] {
        assert!(present(&broker, &site, &issued).await.is_err(), "{cause}");
        broker.logged(&["WARN", cause]).await;
    }
}

#[tokio::test]
async fn a_version_1_root_and_a_root_beside_its_expired_self_still_serve() {
    let (site, old) = (Authority::new("site"), Authority::with("old", None, &[]));
    assert!(old.openssl("x509 -text -in ca.pem", &[]).contains("Version: 1 "));
    let current = [&site, &old].map(|it| fs::read(it.cert()).unwrap()).concat();
    let setup = mutual(&site, "");
    site.redate(-3 * DAY_SECS);
    setup.write("ca.pem", [fs::read(site.cert()).unwrap(), current].concat());
    site.redate(0);
    let broker = setup.start().await;
    for issuer in [&site, &old] {
        present(&broker, &site, &issuer.client("a")).await.unwrap().ping().await.unwrap();
    }
}

#[test]
fn an_authority_that_expires_takes_its_clients_with_it_and_no_session_resumes() {
    const LIFETIME_SECS: i64 = 15;
    each(["-tls1_2", "-tls1_3"], async |version| {
        let (site, brief) = (Authority::new("site"), Authority::new("brief"));
        let (device, started) = (brief.client("device"), Instant::now());
        brief.redate(LIFETIME_SECS - 2 * DAY_SECS);
        let broker = trusting(&site, &[&brief]).await;
        let mut connected = present(&broker, &site, &device).await.unwrap();

        // The broker closes the connection over the request, after any ticket that it would send.
        let (address, saved) = (broker.setup.address(0), brief.path("session"));
        let (cert, key) = (device.cert.display(), device.key.display());
        let openssl = format!(
            "echo request | openssl s_client {version} -ign_eof -connect {address} -cert {cert} \
             -key {key} -sess_out {}",
            saved.display()
        );
        run("sh", "-c", &[&openssl]).await;
        broker.logged(&["the first packet is not a CONNECT"]).await;
        assert!(!saved.exists(), "the client has been given a session to resume");

        assert_eq!(connected.expect_closed().await.unwrap().unwrap().code, 0xA0);
        assert!(started.elapsed() >= Duration::from_secs(LIFETIME_SECS.cast_unsigned() - 1));
        assert!(present(&broker, &site, &device).await.is_err());
        broker.logged(&["authority whose own certificate has expired"]).await;
    });
}

#[tokio::test]
async fn serial_numbers_of_32_bytes_are_read_in_certificates_and_in_lists() {
    let site = Authority::new("site");
    let long = |byte: &str| format!("-set_serial 0x{}", byte.repeat(32));
    site.openssl(&format!("x509 -key ca.key {} -in ca.pem -out ca.pem", long("11")), &[]);
    let [good, revoked] = ["22", "33"].map(|byte| {
        let issued = site.client(byte);
        let words = format!(
            "req -new -x509 -config /dev/null -CA ca.pem -CAkey ca.key -subj /CN={byte} \
             -addext extendedKeyUsage=clientAuth {}",
            long(byte)
        );
        let [key, cert] = [&issued.key, &issued.cert].map(|it| it.to_str().unwrap());
        site.openssl(&words, &["-key", key, "-out", cert]);
        issued
    });
    let setup = mutual(&site, "tls.user_from = 'cn'\ntls.crl = 'crl.pem'");
    setup.write("crl.pem", site.crl(&[&revoked]));
    let broker = setup.start().await;
    present(&broker, &site, &good).await.unwrap();
    assert!(present(&broker, &site, &revoked).await.is_err());
    broker.logged(&["WARN", "is revoked"]).await;
}

#[test]
fn an_entry_that_vouches_for_no_client_is_named_and_fails_the_check_if_it_is_the_only_one() {
    each(["has expired", "lacks keyCertSign", "extendedKeyUsage"], async |cause| {
        let site = Authority::new("site");
        let unfit = match cause {
            "lacks keyCertSign" => Authority::with("unfit", None, &[CA, "keyUsage=cRLSign"]),
            "extendedKeyUsage" => {
                Authority::with("unfit", None, &[CA, "extendedKeyUsage=serverAuth"])
            }
            _ => Authority::new("unfit"),
        };
        if cause == "has expired" {
            unfit.redate(-3 * DAY_SECS);
        }
        let broker = trusting(&site, &[&unfit]).await;
        let check = async |number: &str| {
            let words = ["tls.client_ca", number, "CN=unfit", cause];
            broker.logged(&words).await;
            let output = broker.setup.keelmq(&["check"]).await;
            let said = String::from_utf8(output.stderr).unwrap();
            assert!(words.iter().all(|word| said.contains(word)), "{said}");
            output.status.success()
        };
        assert!(!check("number 1").await);

        let both = [&site, &unfit].map(|it| fs::read(it.cert()).unwrap()).concat();
        broker.setup.write("ca.pem", both);
        assert!(check("number 2").await);
    });
}
