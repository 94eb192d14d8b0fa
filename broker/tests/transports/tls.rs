//! Keys, protocol versions, client certificates and record sizes.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use keelmq_conformance::target::Target;
use keelmq_conformance::wire::Publish;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::{Authority, Broker, Key, LOOPBACK_NAMES, Setup, each, eventually, pairs};
use crate::site::{Device, Scheme, Site, enter, mutual, run};

/// Has OpenSSL's client make a handshake and hang up. Returns its account of that.
async fn s_client(broker: &Broker, authority: &Authority, flags: &str) -> (bool, String) {
    let (address, ca) = (broker.setup.address(0), authority.cert());
    let words = format!("s_client -brief -verify_return_error -connect {address} {flags} -CAfile");
    let output = run("openssl", &words, &[ca.to_str().unwrap()]).await;
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn every_form_of_key_serves_both_versions() {
    let forms = [
        (Key::RsaPkcs1, "BEGIN RSA PRIVATE KEY"),
        (Key::RsaPkcs8, "BEGIN PRIVATE KEY"),
        (Key::EcSec1, "BEGIN EC PRIVATE KEY"),
        (Key::EcPkcs8, "BEGIN PRIVATE KEY"),
        (Key::Ed25519, "BEGIN PRIVATE KEY"),
    ];
    each(forms, async |(kind, label)| {
        let authority = Authority::new("site");
        let server = authority.issue("broker", kind, &[LOOPBACK_NAMES]);
        assert!(fs::read_to_string(&server.key).unwrap().contains(label));
        let broker = Broker::start(&format!("[[listeners]]\n{}", server.toml())).await;
        for (flag, version) in [("-tls1_2", "TLSv1.2"), ("-tls1_3", "TLSv1.3")] {
            let (is_ok, account) = s_client(&broker, &authority, flag).await;
            assert!(is_ok && account.contains(version), "{account}");
        }
        enter(&broker, &authority.options(None)).await.unwrap().ping().await.unwrap();
    });
}

/// Mosquitto's manual has long led to such a certificate.
#[tokio::test]
async fn a_version_1_certificate_serves_from_one_file_saved_on_windows() {
    let authority = Authority::new("site");
    let server = authority.issue("localhost", Key::EcPkcs8, &[]);
    let text = [&server.cert, &server.key].map(|path| fs::read_to_string(path).unwrap()).concat();
    let setup = Setup::new("[[listeners]]\ntls = { cert = 'both.pem', key = 'both.pem' }");
    setup.write("both.pem", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let (is_ok, account) = s_client(&setup.start().await, &authority, "-tls1_3").await;
    assert!(is_ok, "{account}");
}

#[tokio::test]
async fn min_version_keeps_tls_1_2_out_and_the_log_names_the_key() {
    let authority = Authority::new("site");
    let tls = format!("{}tls.min_version = '1.3'", authority.server().toml());
    let broker = Broker::start(&format!("[[listeners]]\n{tls}")).await;
    assert!(s_client(&broker, &authority, "-tls1_3").await.0);
    assert!(!s_client(&broker, &authority, "-tls1_2").await.0);
    broker.logged(&["WARN", "offers TLS 1.2 at most, and tls.min_version is 1.3"]).await;
}

#[tokio::test]
async fn only_a_valid_client_certificate_gets_in_and_the_log_says_why() {
    let (authority, stranger) = (Authority::new("site"), Authority::new("stranger"));
    let (impostor, revoked) = (Authority::new("site"), authority.client("revoked"));
    // Two of them have the same line, which a lower level would only count.
    let setup = mutual(&authority, "tls.crl = 'crl.pem'\n[log]\nlevel = 'debug'");
    setup.write("crl.pem", authority.crl(&[&revoked]));
    let broker = setup.start().await;
    let issue = |extensions| Some(authority.issue("device", Key::EcPkcs8, extensions));
    let refused = [
        (None, "has no certificate"),
        (Some(stranger.client("device")), "not signed by an authority in tls.client_ca"),
        (Some(impostor.client("device")), "not signed by an authority in tls.client_ca"),
        (Some(revoked), "is revoked"),
        (issue(&["extendedKeyUsage=serverAuth"]), "extendedKeyUsage"),
        (issue(&["basicConstraints=CA:TRUE", "keyUsage=keyCertSign"]), "CA:TRUE"),
    ];
    for (count, (client, cause)) in (1..).zip(refused) {
        assert!(enter(&broker, &authority.options(client.as_ref())).await.is_err(), "{cause}");
        let nth = async || broker.lines_with(&["WARN", "TLS"]).into_iter().nth(count - 1).ok_or(());
        let line = eventually("a warning", nth).await;
        assert!(line.has_all(&[cause]), "{line:?}");
    }
    enter(&broker, &authority.options(Some(&authority.client("device")))).await.unwrap();
}

#[tokio::test]
async fn check_and_run_name_the_file_that_is_wrong() {
    let authority = Authority::new("site");
    let (server, other) = (authority.server(), authority.server());
    authority.openssl("pkey -aes256 -passout pass:secret -in 0.key -out locked.key", &[]);
    authority.openssl("genrsa -out short.key 1024", &[]);
    let read = |path| fs::read(path).unwrap();
    let good = [
        ("cert", read(server.cert)),
        ("key", read(server.key)),
        ("client_ca", read(authority.cert())),
        ("crl", authority.crl(&[])),
    ];
    let cases = [
        ("cert", None, "No such file"),
        ("cert", Some(good[1].1.clone()), "no certificate in PEM format"),
        ("cert", Some(good[0].1[..200].to_vec()), "cut short"),
        ("key", Some(read(other.key)), "not the key of the first certificate"),
        ("key", Some(read(authority.path("locked.key"))), "encrypted"),
        ("key", Some(read(authority.path("short.key"))), "2048"),
        ("client_ca", Some(vec![]), "no certificate in PEM format"),
        ("crl", Some(good[0].1.clone()), "no revocation list"),
        (
            "crl",
            Some(b"-----BEGIN X509 CRL-----\nMAA=\n-----END X509 CRL-----\n".into()),
            "damaged",
        ),
    ];
    let files = "cert = 'cert', key = 'key', client_ca = 'client_ca', crl = 'crl'";
    let setup = Setup::new(&format!("[[listeners]]\n[[listeners]]\ntls = {{ {files} }}"));
    let restore = || good.iter().for_each(|(name, text)| _ = setup.write(name, text));
    for (name, text, cause) in cases {
        restore();
        match text {
            Some(text) => _ = setup.write(name, text),
            None => fs::remove_file(setup.path(name)).unwrap(),
        }
        for command in ["check", "run"] {
            let output = setup.keelmq(&[command]).await;
            let said = String::from_utf8(output.stderr).unwrap();
            let place = format!("listeners[1].tls.{name}: {}", setup.path(name).display());
            assert!(said.contains(&place) && said.contains(cause), "{cause}: {said}");
            assert_eq!(output.status.code(), Some(1));
        }
    }
    restore();
    let summary = String::from_utf8(setup.keelmq(&["check"]).await.stdout).unwrap();
    assert!(summary.contains(&format!("mqtts  {}", setup.address(1))), "{summary}");
}

/// Passes one connection on, and notes the largest record that comes back.
async fn relay(door: TcpListener, broker: SocketAddr, largest: Arc<AtomicUsize>) {
    let (mut from_client, mut to_client) = door.accept().await.unwrap().0.into_split();
    let (mut from_broker, mut to_broker) = TcpStream::connect(broker).await.unwrap().into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_broker).await });
    let mut record = vec![0; 5];
    while from_broker.read_exact(&mut record[..5]).await.is_ok() {
        record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        from_broker.read_exact(&mut record[5..]).await.unwrap();
        largest.fetch_max(record.len(), Ordering::Relaxed);
        _ = to_client.write_all(&record).await;
    }
}

#[test]
fn a_device_with_a_small_buffer_takes_its_retained_messages() {
    let cases = [("1 KiB", 1000..=1024), ("16 KiB", 16_000..=16_384)];
    each(pairs(cases, ["-tls1_2", "-tls1_3"]), async |((cap, sizes), version)| {
        let authority = Authority::new("site");
        let tls = format!("{}tls.max_record_size = '{cap}'", authority.server().toml());
        let broker = Broker::start(&format!("[[listeners]]\n{tls}")).await;
        let mut source = enter(&broker, &authority.options(None)).await.unwrap();
        let retained = |it| Publish::new(format!("t/{it:02}"), vec![b'x'; 700]).qos(1).retain();
        source.publish_all((0..50).map(retained)).await.unwrap();

        let (door, largest) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::default());
        let address = door.local_addr().unwrap();
        tokio::spawn(relay(door, broker.setup.address(0), Arc::clone(&largest)));
        let mut device = Device::start(&format!("{version} -connect {address}"));
        device.subscribe("t/#").await;
        assert_eq!(device.client.receive_many(50).await.unwrap().len(), 50);
        let largest = largest.load(Ordering::Relaxed);
        assert!(sizes.contains(&largest), "a record of {largest} bytes");
    });
}

/// The processor time, in ticks, of the broker's threads whose names start with `prefix`.
fn ticks(broker: &Broker, prefix: &str) -> u64 {
    let threads = fs::read_dir(format!("/proc/{}/task", broker.pid())).unwrap();
    let stats = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("stat")).ok());
    let times = |stat: String| -> u64 {
        stat.split(' ').skip(13).take(2).map(|field| field.parse::<u64>().unwrap()).sum()
    };
    stats.filter(|stat| stat.contains(&format!("({prefix}"))).map(times).sum()
}

#[tokio::test]
async fn handshakes_cost_the_workers_little() {
    let site = Site::start("", "").await;
    let options = site.authority.options(None);
    for _ in 0..10_000 {
        // A new target has no session to resume.
        let url = site.broker.setup.url(Scheme::Mqtts as usize);
        Target::new(&url, &options).unwrap().open().await.unwrap();
        if ticks(&site.broker, "keelmq-hand") + ticks(&site.broker, "keelmq-worker") >= 50 {
            break;
        }
    }
    assert!(ticks(&site.broker, "keelmq-hand") > ticks(&site.broker, "keelmq-worker"));
}
