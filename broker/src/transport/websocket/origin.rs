//! Which web page has opened a WebSocket.
//!
//! A browser lets a page from any site connect to loopback, and presents its user's certificate for
//! it. So neither of those shows that the operator meant the page to get in.

use std::net::IpAddr;

use tungstenite::handshake::server::Request;
use tungstenite::http::Uri;
use tungstenite::http::header::{HOST, ORIGIN};

use crate::config::Listener;

/// The `Origin` for which `strict_origins` refuses the request. A request without one is not from a
/// browser, and its sender could have named any site.
pub fn unlisted(request: &Request, listener: &Listener) -> Option<String> {
    let sites = request.headers().get_all(ORIGIN).iter().filter(|_| listener.strict_origins);
    let mut sites = sites.map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned());
    sites.find(|site| !listener.origins.iter().any(|it| it.eq_ignore_ascii_case(site)))
}

/// The request's `Origin`, unless it has none, or that is on loopback or on the listener's host.
/// With `strict_origins` those two are as foreign as any other.
pub fn foreign(request: &Request, listener: &Listener) -> Option<Box<str>> {
    let origin = String::from_utf8_lossy(request.headers().get(ORIGIN)?.as_bytes());
    // Without TLS, any site can make its own name lead to this listener.
    let own = request.headers().get(HOST).filter(|_| listener.tls.is_some());
    let own = own.and_then(|it| host(it.to_str().ok()?));
    let is_near = host(&origin).is_some_and(|it| is_loopback(&it) || Some(it) == own);
    (!is_near || listener.strict_origins).then(|| origin.into())
}

fn host(address: &str) -> Option<String> {
    Some(address.parse::<Uri>().ok()?.host()?.to_ascii_lowercase())
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback())
}
