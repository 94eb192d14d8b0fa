//! Devices with old ciphers or home-made certificates. OpenSSL's client plays them.

use std::fs::{self, File};
use std::net::SocketAddr;

use keelmq_conformance::wire::{Connect, Publish, Version};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::harness::{
    Authority, Broker, Issued, Key, LOOPBACK_NAMES, Setup, command, each, eventually, pairs,
    reserve_port,
};
use crate::site::{Device, gets_in, mutual, run};

const MANUAL: &str = include_str!("../../../docs/transports.md");
const PSK: &str = "000102030405060708090a0b0c0d0e0f";

/// The flags of each kind, what the log says is wrong, and what it says that the device offers.
const MODEMS: [(&str, &str, &str); 5] = [
    ("-tls1 -cipher AES128-SHA", "TLS 1.0 at most", "TLS 1.0 with TLS_RSA_WITH_AES_128_CBC_SHA."),
    ("-tls1_1 -cipher ECDHE-RSA-AES256-SHA", "TLS 1.1 at most", "ECDHE_RSA_WITH_AES_256_CBC_SHA."),
    ("-tls1_2 -cipher ECDHE-RSA-AES128-SHA256", "no cipher with ECDHE and GCM", "_CBC_SHA256."),
    (
        "-tls1_2 -cipher AES256-GCM-SHA384",
        "no cipher with ECDHE",
        "TLS_RSA_WITH_AES_256_GCM_SHA384",
    ),
    ("-tls1_2 -cipher PSK-AES128-CCM8", "no cipher with ECDHE", "TLS_PSK_WITH_AES_128_CCM_8"),
];

fn modem(flags: &str, address: SocketAddr) -> String {
    let key =
        if flags.contains("PSK") { format!(" -psk_identity modem -psk {PSK}") } else { "".into() };
    format!("{flags}:@SECLEVEL=0 -connect {address}{key}")
}

/// The first code block in `language` of the section that the log points to.
fn example(language: &str) -> &'static str {
    let section = MANUAL.split_once("### Old devices\n").unwrap().1;
    let block = section.split_once(&format!("```{language}\n")).unwrap().1;
    block.split_once("```").unwrap().0
}

#[tokio::test]
async fn the_log_says_what_a_modem_offers_and_where_the_remedy_is() {
    let site = Authority::new("site");
    let server = site.issue("broker", Key::RsaPkcs8, &[LOOPBACK_NAMES]);
    let broker = Broker::start(&format!("[[listeners]]\n{}", server.toml())).await;
    let others = [
        ("-tls1_2 -cipher ECDHE-ECDSA-AES128-GCM-SHA256", "fit the RSA key", "TLS_ECDHE_ECDSA_"),
        ("-tls1_2 -curves P-521 -cipher ALL", "none of the curves", " more."),
    ];
    for (flags, cause, offer) in MODEMS.into_iter().chain(others) {
        let words = format!("s_client {}", modem(flags, broker.setup.address(0)));
        assert!(!run("openssl", &words, &[]).await.status.success());
        broker.logged(&["WARN", cause, offer, "Old devices", "docs/transports.md"]).await;
    }
    broker.logged(&[example("text").trim_end()]).await;

    // OpenSSL no longer sends a hello in the format of SSL 2.
    let hello = [&b"\x80\x1f\x01\x03\x01\0\x06\0\0\0\x10\x07\0\xc0\0\0\x0a"[..], &[7; 16]].concat();
    let mut tcp = TcpStream::connect(broker.setup.address(0)).await.unwrap();
    tcp.write_all(&hello).await.unwrap();
    broker
        .logged(&["WARN", "format of SSL 2", "TLS 1.0 with TLS_RSA_WITH_3DES_EDE_CBC_SHA."])
        .await;
}

#[tokio::test]
async fn the_proxy_of_the_manual_lets_each_modem_in_under_its_own_address() {
    let listener = example("toml").replace("bind = \"127.0.0.1:1884\"", "");
    let setup = Setup::new(&format!("log.level = 'debug'\n{listener}"));
    assert!(setup.passwd(&["modem"], "secret").status.success());
    let (site, (_reserved, door)) = (Authority::new("site"), reserve_port());
    let Issued { cert, key } = site.issue("broker", Key::RsaPkcs8, &[LOOPBACK_NAMES]);
    setup.write("fullchain.pem", fs::read(cert).unwrap());
    setup.write("key.pem", fs::read(key).unwrap());
    setup.write("psk.txt", format!("modem:{PSK}\n"));
    let config = example("ini")
        .replace("127.0.0.1:1884", &setup.address(0).to_string())
        .replace("= 8884", &format!("= {door}"))
        .replace("/etc/stunnel/", setup.path("").to_str().unwrap());
    let mut stunnel = tokio::process::Command::from(command("stunnel"));
    stunnel.arg(setup.write("modems.conf", config));
    let log = setup.path("stunnel.log");
    let _stunnel = stunnel.stderr(File::create(&log).unwrap()).kill_on_drop(true).spawn().unwrap();
    let broker = setup.start().await;
    let knock = async || TcpStream::connect(door).await.map_err(|_| fs::read_to_string(&log));
    eventually("stunnel to listen", knock).await;

    for (number, (flags, ..)) in (2..).zip(MODEMS) {
        let (id, address) = (format!("modem-{number}"), format!("127.0.0.{number}:"));
        let mut device = Device::start(&format!("{} -bind {address}0", modem(flags, door)));
        let connect = Connect::new(Version::V311, &id).login("modem", "secret");
        assert_eq!(device.client.handshake(connect).await.unwrap().reason, 0, "{flags}");
        device.client.publish(Publish::new("t", "m").qos(1)).await.unwrap();
        broker.logged(&["connected", &id, &address]).await;
    }
}

#[test]
fn home_made_certificates_get_in_and_are_checked_like_any_other() {
    let kinds = [&[][..], &["basicConstraints=critical,CA:TRUE"]];
    each(pairs(kinds, ["-tls1_2", "-tls1_3"]), async |(extensions, version)| {
        let (site, impostor) = (Authority::new("site"), Authority::new("site"));
        let [own, stranger] = ["own", "own"].map(|name| Authority::with(name, None, extensions));
        let expired = Authority::with("expired", Some(&site), extensions);
        expired.redate(-3 * 86_400);
        let setup = mutual(&site, "tls.client_id_from = 'cn'\n[log]\nlevel = 'debug'");
        setup.write("ca.pem", [&site, &own].map(|it| fs::read(it.cert()).unwrap()).concat());
        let broker = setup.start().await;

        let device = site.issue("device", Key::RsaPkcs8, extensions);
        let text = site.openssl("x509 -text -in", &[device.cert.to_str().unwrap()]);
        assert_eq!(text.contains("Version: 1 "), extensions.is_empty());
        for (issued, name) in [(device, "\"device\""), (own.own(), "\"own\"")] {
            assert!(gets_in(&broker, version, &issued).await, "{name}");
            broker.logged(&["connected", name]).await;
        }
        for (issued, words) in [
            (impostor.issue("forged", Key::EcPkcs8, extensions), ["not signed by", "CN=forged"]),
            (stranger.own(), ["not signed by", "CN=own"]),
            (expired.own(), ["has expired", "CN=expired"]),
        ] {
            assert!(!gets_in(&broker, version, &issued).await, "{words:?}");
            broker.logged(&words).await;
        }
    });
}

#[tokio::test]
async fn a_version_1_certificate_signs_no_others_and_leaves_with_its_authority() {
    let (site, other) = (Authority::new("site"), Authority::new("other"));
    let device = Authority::with("device", Some(&site), &[]);
    let broker = mutual(&site, "").start().await;
    assert!(!gets_in(&broker, "-tls1_3", &device.client("admin").followed_by(&[&device])).await);

    let Issued { cert, key } = device.own();
    let (address, cert, key) = (broker.setup.address(0), cert.display(), key.display());
    let mut connected = Device::start(&format!("-connect {address} -cert {cert} -key {key}"));
    connected.subscribe("t").await;
    broker.setup.write("ca.pem", fs::read(other.cert()).unwrap());
    broker.logged(&["WARN", "has left tls.client_ca"]).await;
}

#[tokio::test]
async fn a_weak_key_or_signature_is_named() {
    let (site, weak) = (Authority::new("site"), Authority::new("weak"));
    weak.openssl("genrsa -out ca.key 1024", &[]);
    weak.redate(0);
    let setup = mutual(&site, "");
    setup.write("ca.pem", [&site, &weak].map(|it| fs::read(it.cert()).unwrap()).concat());
    let broker = setup.start().await;
    broker.logged(&["WARN", "CN=weak", "RSA of 1024 bits", "vouches for no client"]).await;
    let issue = |name: &str, flags: &str| {
        let words = format!(
            "req -new -x509 -config /dev/null -noenc -CA ca.pem -CAkey ca.key -subj /CN={name} \
             -keyout {name}.key -out {name}.pem {flags}"
        );
        site.openssl(&words, &[]);
        Issued { cert: site.path(&format!("{name}.pem")), key: site.path(&format!("{name}.key")) }
    };
    for (issued, cause) in [
        (issue("short", "-newkey rsa:1024"), "certificate has a key that is RSA of 1024 bits"),
        (issue("curve", "-newkey ec -pkeyopt ec_paramgen_curve:P-521"), "ECDSA on secp521r1"),
        (issue("digest", "-newkey rsa:2048 -sha1"), "depends on a signature by"),
        (weak.client("below"), "whose own certificate has a key that is RSA of 1024 bits"),
    ] {
        assert!(!gets_in(&broker, "-tls1_2", &issued).await, "{cause}");
        broker.logged(&["WARN", cause]).await;
    }
}
