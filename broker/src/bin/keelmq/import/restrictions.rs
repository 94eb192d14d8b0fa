//! The directives with which Mosquitto refuses something that KeelMQ would allow.

use super::directive::Directive;
use super::error::Error;

/// Directives that restrict clients only at some values. At the others, they match KeelMQ.
pub const SETTINGS: &str = "accept_protocol_versions allow_zero_length_clientid max_qos \
    proxy_protocol_v2_require_tls require_certificate retain_available tls_keyform \
    use_identity_as_username use_subject_as_username use_username_as_clientid";

pub const UNKNOWN: &str = "this directive is unknown, and may restrict access; correct it, or \
    delete it if it does not, and import again";

/// If a listener must not be enabled without this line, returns what KeelMQ lacks and what to do.
/// Lines that have been converted do not come here.
pub fn unsupported(line: &Directive) -> Result<Option<&'static str>, Error> {
    Ok(Some(match &*line.name {
        "plugin" | "auth_plugin" | "global_plugin" | "plugin_use" => {
            "there are no plugins; put its checks in [auth]"
        }
        "clientid_prefixes" => "any client id is taken; give the clients passwords",
        "allow_zero_length_clientid" if !line.flag()? => {
            "a client without an id is given one; decide whether that will do"
        }
        "retain_available" if !line.flag()? => {
            "a client that may publish may also retain; decide whether that will do"
        }
        "max_qos" if line.number::<u8>()? < 2 => "every QoS is taken; decide whether that will do",
        "accept_protocol_versions" if !lists_every_version(line)? => {
            "MQTT 3.1, 3.1.1 and 5 are all taken; decide whether that will do"
        }
        "tls_version" if !["tlsv1", "tlsv1.1", "tlsv1.2"].contains(&line.word()) => {
            "TLS 1.2 is taken too; decide whether that will do"
        }
        "require_certificate" if line.flag()? => "it needs TLS; set tls.cert, key and client_ca",
        "use_identity_as_username" if line.flag()? => {
            "it needs client certificates; set tls.client_ca and tls.user_from"
        }
        "use_subject_as_username" if line.flag()? => {
            "a whole subject is no user name; set tls.user_from, and rename the ACL's users"
        }
        "use_username_as_clientid" if line.flag()? => {
            "only a certificate can set the client id; use %u in place of %c in the ACL"
        }
        "proxy_protocol_v2_require_tls" if line.flag()? => {
            "the header's TLS fields are not read; have the proxy refuse plain connections"
        }
        "bind_interface" => "put that interface's address in bind",
        "mount_point" => "topics get no prefix; keep the clients apart with an ACL",
        "psk_hint" => "there is no TLS-PSK; use certificates or passwords",
        "tls_keyform" if line.word() == "pem" => return Ok(None),
        "tls_engine" | "tls_keyform" => "there are no engines; put the key in a PEM file",
        "websockets_origin" => {
            "list the sites in origins; pages from others still get in with a login"
        }
        _ => return Ok(None),
    }))
}

fn lists_every_version(line: &Directive) -> Result<bool, Error> {
    let listed = Vec::from_iter(line.text()?.split([',', ' ', '\t']));
    Ok(["3", "4", "5"].iter().all(|version| listed.contains(version)))
}
