//! Host names, `*` and interfaces, on machines with and without IPv6.

use std::net::{IpAddr, SocketAddr};

use keelmq_conformance::client::{Client, Error};
use keelmq_conformance::wire::{Connect, Version};
use socket2::{Domain, Socket, Type};

use crate::harness::{Broker, Setup, command, each, eventually, pairs};
use crate::site::{connect, reload};

/// `keys` go into the one listener. See `network.c` for `ipv6`.
fn setup(keys: &str, ipv6: &str) -> Setup {
    let mut setup = Setup::new(&format!("auth.allow_anonymous = true\n[[listeners]]\n{keys}"));
    let (source, library) =
        (setup.write("network.c", include_str!("network.c")), setup.path("network.so"));
    let compiled =
        command("cc").args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).status();
    assert!(compiled.unwrap().success());
    setup.launcher.push(format!("LD_PRELOAD={}", library.display()).into());
    setup.launcher.push(format!("IPV6={ipv6}").into());
    setup
}

fn has_ipv6() -> bool {
    std::net::TcpListener::bind("[::1]:0").is_ok()
}

/// A port that the broker can take on any address, and that nothing else is given.
fn reserve_everywhere() -> (Socket, u16) {
    let any: SocketAddr = if has_ipv6() { "[::]:0" } else { "0.0.0.0:0" }.parse().unwrap();
    let socket = Socket::new(Domain::for_address(any), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    if any.is_ipv6() {
        socket.set_only_v6(false).unwrap();
    }
    socket.bind(&any.into()).unwrap();
    let port = socket.local_addr().unwrap().as_socket().unwrap().port();
    (socket, port)
}

/// The port of the first listener.
async fn port(broker: &Broker) -> u16 {
    let address = broker.logged(&["listening", "mqtt"]).await.fields["address"].take();
    address.as_str().unwrap().parse::<SocketAddr>().unwrap().port()
}

async fn enter(ip: &str, port: u16) -> Result<Client, Error> {
    let address = SocketAddr::new(ip.parse::<IpAddr>().unwrap(), port);
    connect(&format!("mqtt://{address}").parse().unwrap(), Connect::new(Version::V5, "")).await
}

/// The addresses that the broker has logged, which must all have `port`.
fn listening(broker: &Broker, port: u16) -> Vec<String> {
    let lines = broker.lines_with(&["listening", "mqtt"]).into_iter();
    let addresses = lines.map(|it| it.fields["address"].as_str().unwrap().to_owned());
    addresses.map(|it| it.strip_suffix(&format!(":{port}")).unwrap().to_owned()).collect()
}

async fn failure(setup: Setup) -> String {
    let mut broker = Broker::stopped(setup);
    broker.spawn();
    assert_eq!(broker.wait().await.code(), Some(1));
    broker.log().into_iter().map(|line| line.text).collect()
}

#[test]
fn a_name_has_all_its_addresses_on_one_port_and_does_without_ipv6() {
    let binds = [
        ("bind = 'localhost:0'", &["127.0.0.1"][..], "[::1]"),
        ("bind = '*:0'", &["0.0.0.0"], "[::]"),
        ("bind = 'broker.test:0'", &["127.0.0.2", "127.0.0.3"], "[::1]"),
        ("bind = 'localhost:0'\ninterface = 'lo'", &["127.0.0.1"], "[::1]"),
    ];
    each(binds, async |(keys, four, six)| {
        for ipv6 in ["working", "crowded", "missing", "disabled"] {
            let broker = setup(keys, ipv6).start().await;
            let (port, mut expected) = (port(&broker).await, four.to_vec());
            for ip in four {
                enter(&ip.replace("0.0.0.0", "127.0.0.9"), port).await.unwrap();
            }
            if has_ipv6() && ["working", "crowded"].contains(&ipv6) {
                enter("::1", port).await.unwrap();
                expected.push(six);
            }
            // Where IPv6 is disabled, `[::]` can still be bound.
            if has_ipv6() || six != "[::]" {
                assert_eq!(listening(&broker, port), expected, "{ipv6}");
            }
        }
    });
}

#[test]
fn an_ipv6_address_that_is_written_out_must_be_available() {
    each(pairs(["[::]:0", "[::1]:0"], ["missing", "disabled"]), async |(bind, ipv6)| {
        let said = failure(setup(&format!("bind = '{bind}'"), ipv6)).await;
        assert!(said.contains(&format!("listeners[0].bind: cannot listen on {bind}")), "{said}");
    });
}

#[test]
fn a_host_or_an_interface_that_cannot_be_used_is_named() {
    let cases = [
        ("bind = 'other.test:1'", "listeners[0].bind: cannot listen on other.test:1: "),
        (
            "bind = '*:1'\ninterface = 'none7'",
            "interface: cannot listen on *:1: there is no interface none7",
        ),
        ("bind = '192.0.2.77:1'\ninterface = 'lo'", "the interface lo has only 127.0.0.1"),
        (
            "bind = '127.0.0.3:1'\n[[listeners]]\nbind = 'broker.test:1'",
            "listeners[1].bind: cannot listen on 127.0.0.3:1: it is already taken by listeners[0]",
        ),
    ];
    each(cases, async |(keys, cause)| {
        let setup = setup(keys, "working");
        let mut check = setup.command(&["check"]);
        let output = check.env("LD_PRELOAD", setup.path("network.so")).env("IPV6", "").output();
        for said in [String::from_utf8(output.unwrap().stderr).unwrap(), failure(setup).await] {
            assert!(said.contains(cause), "{said}");
        }
    });
}

#[tokio::test]
async fn an_interface_takes_its_own_addresses_and_leaves_the_port_free_on_others() {
    let (_reserved, port) = reserve_everywhere();
    let on_interface = format!(
        "auth.allow_anonymous = true\n[[listeners]]\nbind = '*:{port}'\ninterface = 'lo'\n"
    );
    let mut broker = Broker::start(&on_interface).await;
    let mut client = enter("127.0.0.1", port).await.unwrap();
    assert!(enter("127.0.0.2", port).await.is_err());
    assert!(broker.setup.keelmq(&["pub", "-t", "t", "-m", "m"]).await.status.success());
    let summary = String::from_utf8(broker.setup.keelmq(&["check"]).await.stdout).unwrap();
    assert!(summary.contains(&format!("*:{port} on lo (127.0.0.1:{port}")), "{summary}");

    broker.setup.configure(&format!("{on_interface}[[listeners]]\nbind = '127.0.0.2:{port}'"));
    reload(&mut broker).await;
    enter("127.0.0.2", port).await.unwrap();
    client.ping().await.unwrap();
}

#[tokio::test]
async fn a_reload_keeps_the_port_that_the_kernel_has_picked_for_a_name() {
    let mut broker = Broker::start("[[listeners]]\nbind = 'localhost:0'").await;
    let port = port(&broker).await;
    let (before, mut client) = (listening(&broker, port), enter("127.0.0.1", port).await.unwrap());
    reload(&mut broker).await;
    client.ping().await.unwrap();
    enter("127.0.0.1", port).await.unwrap();
    assert_eq!(listening(&broker, port), before);
}

#[tokio::test]
async fn localhost_leaves_ipv6_to_a_listener_that_names_it_and_takes_it_back() {
    if !has_ipv6() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let (_reserved, port) = reserve_everywhere();
    let name = format!("[[listeners]]\nbind = 'localhost:{port}'\n");
    let closed = format!("[[listeners]]\nbind = '[::1]:{port}'\nauth.allow_anonymous = false");
    let mut broker = Broker::start(&format!("{name}{closed}")).await;
    enter("127.0.0.1", port).await.unwrap();
    assert!(enter("::1", port).await.is_err());
    broker.logged(&["WARN", "[::1]", "needs a login"]).await;

    broker.setup.configure(&name);
    reload(&mut broker).await;
    eventually("the name to have both", async || enter("::1", port).await).await;
}
