//! Other people's clients, and `keelmq pub` and `sub`. Each sends a message and must get it back.

use std::process::Output;

use crate::harness::{Authority, Broker, Key, each, pairs};
use crate::site::{Scheme, Site, mutual, run};

const KEELMQ: &str = env!("CARGO_BIN_EXE_keelmq");

const PAHO: &str = r#"
import sys, paho.mqtt.client as mqtt
scheme, port, level, ca = sys.argv[1:]
version = {"callback_api_version": mqtt.CallbackAPIVersion.VERSION2} if hasattr(mqtt, "CallbackAPIVersion") else {}
client = mqtt.Client(client_id="paho", protocol=int(level), transport="websockets" if "Ws" in scheme else "tcp", **version)
if scheme != "Ws":
    client.tls_set(ca)
client.on_connect = lambda *_: client.subscribe("t", 2)
client.on_subscribe = lambda *_: client.publish("t", "ab" * 40000, 2)
client.on_message = lambda _, __, message: (print(message.payload.decode()), client.disconnect())
client.connect("localhost", int(port))
client.loop_forever()
"#;

const MQTT_JS: &str = r#"
const [url, level, ca] = process.argv.slice(1)
const client = require('mqtt').connect(url, {
  protocolId: level === '3' ? 'MQIsdp' : 'MQTT', protocolVersion: Number(level),
  ca: require('fs').readFileSync(ca), reconnectPeriod: 0
})
client.on('connect', () => client.subscribe('t', { qos: 2 }, () => client.publish('t', 'ab'.repeat(40000), { qos: 2 })))
client.on('message', (_, payload) => { console.log(String(payload)); client.end() })
"#;

fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

fn complaint(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn paho_python_speaks_every_version_over_every_transport() {
    each(Scheme::WRAPPED, async |scheme| {
        let site = Site::start("", "").await;
        let (port, ca) = (site.target(scheme).port.to_string(), site.authority.cert());
        for level in ["3", "4", "5"] {
            let args = [PAHO, &format!("{scheme:?}"), &port, level, ca.to_str().unwrap()];
            assert!(printed(run("/usr/bin/python3", "-c", &args).await) == "ab".repeat(40_000));
        }
    });
}

#[test]
fn mqtt_js_speaks_every_version_over_websocket() {
    each([Scheme::Ws, Scheme::Wss], async |scheme| {
        let site = Site::start("", "").await;
        let (url, ca) = (site.broker.setup.url(scheme as usize), site.authority.cert());
        for level in ["3", "4", "5"] {
            let args = [MQTT_JS, &url, level, ca.to_str().unwrap()];
            assert!(printed(run("node", "-e", &args).await) == "ab".repeat(40_000));
        }
    });
}

#[test]
fn our_clients_and_mosquittos_take_the_same_flags_for_mutual_tls() {
    let tools =
        [[(KEELMQ, "pub"), ("mosquitto_sub", "")], [("mosquitto_pub", ""), (KEELMQ, "sub")]];
    each(pairs(tools, ["tlsv1.2", "tlsv1.3"]), async |([publisher, subscriber], version)| {
        let authority = Authority::new("site");
        let (broker, client) = (mutual(&authority, "").start().await, authority.client("device"));
        let (port, ca) = (broker.setup.address(0).port(), authority.cert());
        let (ca, cert, key) = (ca.display(), client.cert.display(), client.key.display());
        let flags = format!(
            "-h localhost -p {port} --cafile {ca} --cert {cert} --key {key} \
             --tls-version {version} --tls-alpn mqtt -t t -q 2"
        );
        let message = "ab".repeat(40_000);
        printed(run(publisher.0, &format!("{} {flags} -r -m", publisher.1), &[&message]).await);
        let received = run(subscriber.0, &format!("{} {flags} -C 1", subscriber.1), &[]).await;
        assert!(printed(received) == message);
    });
}

#[tokio::test]
async fn pub_and_sub_find_the_tls_listener_in_the_config_and_move_a_large_message() {
    let Site { broker, authority } = Site::start("", "").await;
    let (message, folder) = ("0123456789".repeat(1 << 20), authority.path(""));
    let (file, folder) = (broker.setup.write("message", &message), folder.to_str().unwrap());
    let publish = ["pub", "--capath", folder, "-t", "t", "-r", "-q1", "-f", file.to_str().unwrap()];
    printed(broker.setup.keelmq(&publish).await);
    let received = broker.setup.keelmq(&["sub", "--capath", folder, "-t", "t", "-C1"]).await;
    assert!(printed(received) == message);
}

#[tokio::test]
async fn insecure_excuses_the_wrong_name_but_not_the_wrong_authority() {
    let (authority, stranger) = (Authority::new("site"), Authority::new("stranger"));
    let server = authority.issue("broker", Key::EcPkcs8, &["subjectAltName=DNS:elsewhere.test"]);
    let broker = Broker::start(&format!("[[listeners]]\n{}", server.toml())).await;
    let publish = async |trusted: &Authority, more: &[&str]| {
        let ca = trusted.cert();
        let args =
            [&["pub", "-t", "t", "-m", "m", "--cafile", ca.to_str().unwrap()], more].concat();
        broker.setup.keelmq(&args).await
    };
    assert!(complaint(publish(&authority, &[]).await).contains("not valid for name \"localhost\""));
    printed(publish(&authority, &["--insecure"]).await);
    assert!(complaint(publish(&stranger, &["--insecure"]).await).contains("issuer is not trusted"));
    let plain = broker.setup.keelmq(&["pub", "-t", "t", "-m", "m"]).await;
    assert!(complaint(plain).contains("no plain TCP listener"));
    let missing = ["--cert", "missing.pem", "--key", "missing.key"];
    assert!(complaint(publish(&authority, &missing).await).contains("cannot use missing.pem"));
}
