//! Unix sockets, and their files.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixListener;

use keelmq_conformance::client::Client;
use keelmq_conformance::wire::{Connect, Publish, Version};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::harness::{Authority, Broker, PATIENCE, Setup, Stop};
use crate::site::{reload, run};

const LISTENER: &str = "[[listeners]]\nbind = 'unix:mqtt.sock'\n";

const PAHO_OVER_WEBSOCKET: &str = r#"
import socket, sys, paho.mqtt.client as mqtt
def unix(*_, **__):
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(sys.argv[1])
    return stream
socket.create_connection = unix
version = {"callback_api_version": mqtt.CallbackAPIVersion.VERSION2} if hasattr(mqtt, "CallbackAPIVersion") else {}
client = mqtt.Client(transport="websockets", **version)
client.on_connect = lambda *_: client.subscribe("t")
client.on_message = lambda _, __, message: (print(message.payload.decode()), client.disconnect())
client.connect("localhost")
client.loop_forever()
"#;

/// Sends `header` before the CONNECT.
async fn enter(broker: &Broker, file: &str, header: &str, id: &str) -> Client {
    let mut stream = UnixStream::connect(broker.setup.path(file)).await.unwrap();
    stream.write_all(header.as_bytes()).await.unwrap();
    let mut client = Client::over(Box::new(stream), Version::V5);
    client.timeout = PATIENCE;
    assert_eq!(client.handshake(Connect::new(Version::V5, id)).await.unwrap().reason, 0);
    client
}

#[tokio::test]
async fn our_clients_and_mosquittos_use_a_broker_that_has_only_a_socket() {
    let broker = Broker::start(LISTENER).await;
    let (path, message) = (broker.setup.path("mqtt.sock"), "0123456789".repeat(1 << 18));
    let (path, file) = (path.to_str().unwrap(), broker.setup.write("message", &message));
    let publish = ["pub", "-t", "t", "-q1", "-r", "-f", file.to_str().unwrap()];
    assert!(broker.setup.keelmq(&publish).await.status.success());
    for received in [
        run("mosquitto_sub", "-t t -C 1 --unix", &[path]).await,
        run(env!("CARGO_BIN_EXE_keelmq"), "sub -t t -C 1 --unix", &[path]).await,
        broker.setup.keelmq(&["sub", "-t", "t", "-C1"]).await,
    ] {
        assert!(received.stdout.trim_ascii_end() == message.as_bytes(), "{:?}", received.status);
    }
    broker.logged(&["listening", &format!("unix:{path}")]).await;
}

#[tokio::test]
async fn it_carries_tls_websocket_and_the_proxy_header() {
    let site = Authority::new("site");
    let more = format!(
        "[[listeners]]\nbind = 'unix:tls'\n{}\
         [[listeners]]\nbind = 'unix:web'\ntransport = 'websocket'\n\
         [[listeners]]\nbind = 'unix:proxy'\nproxies = ['127.0.0.1']\nauth.allow_anonymous = true",
        site.server().toml()
    );
    let broker = Broker::start(&format!("log.level = 'debug'\n{LISTENER}{more}")).await;
    let _local = enter(&broker, "mqtt.sock", "", "near").await;
    broker.logged(&["connected", "near", "\"127.0.0.1:0\""]).await;
    let header = "PROXY TCP4 192.0.2.7 192.0.2.1 4242 1883\r\n";
    let mut far = enter(&broker, "proxy", header, "far").await;
    broker.logged(&["connected", "far", "192.0.2.7:4242"]).await;
    far.publish(Publish::new("t", "across").qos(1).retain()).await.unwrap();

    let (ca, web) = (site.cert(), broker.setup.path("web"));
    for received in [
        broker.setup.keelmq(&["sub", "-t", "t", "-C1", "--cafile", ca.to_str().unwrap()]).await,
        run("/usr/bin/python3", "-c", &[PAHO_OVER_WEBSOCKET, web.to_str().unwrap()]).await,
    ] {
        assert_eq!(received.stdout, b"across\n", "{received:?}");
    }
}

#[tokio::test]
async fn the_file_admits_the_group_goes_with_a_stop_and_is_replaced_after_a_crash() {
    let mut setup = Setup::new(LISTENER);
    setup.launcher.extend(["sh", "-c", "umask 077 && exec \"$@\"", "sh"].map(Into::into));
    let (path, mut broker) = (setup.path("mqtt.sock"), setup.start().await);
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o770);
    broker.stop(Stop::Kill).await;
    assert!(path.exists());
    broker.resume().await;
    let mut client = enter(&broker, "mqtt.sock", "", "a").await;
    broker.stop(Stop::Term).await;
    assert_eq!(client.expect_closed().await.unwrap().unwrap().code, 0x8B);
    assert!(!path.exists());
}

#[tokio::test]
async fn a_live_socket_and_any_other_file_stay_as_they_are() {
    let setup = Setup::new("");
    let _live = UnixListener::bind(setup.path("live")).unwrap();
    drop(UnixListener::bind(setup.path("stale")).unwrap());
    symlink("stale", setup.path("link")).unwrap();
    setup.write("notes", "text");
    let inode = |name| fs::symlink_metadata(setup.path(name)).ok().map(|it| it.ino());
    let long = "n".repeat(108);
    for (name, cause) in [
        ("live", "another listener is using that socket"),
        ("notes", "not a socket"),
        ("link", "not a socket"),
        ("missing/mqtt.sock", "there is no folder"),
        (&long, "Linux allows a socket 107"),
    ] {
        let (before, bind) = (inode(name), format!("unix:{}", setup.path(name).display()));
        let rival = Setup::new(&format!("[[listeners]]\nbind = '{bind}'"));
        let said = rival.refusal().await;
        assert!(said.contains(&format!("listeners[0].bind: cannot listen on {bind}")), "{said}");
        assert!(said.contains(cause), "{said}");
        assert_eq!(inode(name), before);
        // `systemctl reload` runs it while the broker is listening.
        assert_eq!(rival.keelmq(&["check"]).await.status.success(), name == "live");
    }
}

#[tokio::test]
async fn a_reload_keeps_a_socket_makes_a_lost_one_again_and_removes_one_that_has_gone() {
    let mut broker = Broker::start(LISTENER).await;
    let (path, mut client) =
        (broker.setup.path("mqtt.sock"), enter(&broker, "mqtt.sock", "", "a").await);
    let inode = fs::metadata(&path).unwrap().ino();
    broker.setup.configure(&format!("{LISTENER}[[listeners]]\nbind = 'unix:second'"));
    reload(&mut broker).await;
    assert_eq!(fs::metadata(&path).unwrap().ino(), inode);
    enter(&broker, "second", "", "b").await;

    fs::remove_file(&path).unwrap();
    broker.setup.configure(LISTENER);
    reload(&mut broker).await;
    assert!(!broker.setup.path("second").exists());
    enter(&broker, "mqtt.sock", "", "c").await;
    client.ping().await.unwrap();

    broker.setup.write("mqtt.sock", "somebody else's now");
    broker.stop(Stop::Term).await;
    assert!(path.exists());
}
