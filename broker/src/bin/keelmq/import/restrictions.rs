//! The directives with which Mosquitto refuses something that KeelMQ would allow.

use super::directive::Directive;
use super::error::Error;

/// Directives that restrict clients only at some values. At the others, they match KeelMQ.
pub const SETTINGS: &str = "accept_protocol_versions max_qos \
    proxy_protocol_v2_require_tls require_certificate retain_available tls_keyform \
    use_identity_as_username use_subject_as_username";

pub const UNKNOWN: &str = "this directive is unknown, and may restrict access; correct it, or \
    delete it if it does not, and import again";

/// If a listener must not be enabled without this line, returns what KeelMQ lacks and what to do.
/// Lines that have been converted do not come here.
pub fn unsupported(line: &Directive) -> Result<Option<&'static str>, Error> {
    Ok(Some(match &*line.name {
        _ if is_plugin(line, "mosquitto_password_file")
            || is_plugin(line, "mosquitto_acl_file") =>
        {
            "name its file with password_file or acl_file instead, and import again"
        }
        "plugin" | "auth_plugin" | "global_plugin" | "plugin_use" => {
            "there are no plugins; put its checks in [auth]"
        }
        "retain_available" if !line.flag()? => {
            "a client that may publish may also retain; decide whether that will do"
        }
        "max_qos" if line.number::<u8>()? < 2 => "every QoS is taken; decide whether that will do",
        "accept_protocol_versions" if !lists_every_version(line)? => {
            "MQTT 3.1, 3.1.1 and 5 are all taken; decide whether that will do"
        }
        "require_certificate" if line.flag()? => "it needs TLS; set tls.cert, key and client_ca",
        "use_identity_as_username" | "use_subject_as_username" if line.flag()? => {
            "it needs client certificates; set tls.client_ca and tls.user_from"
        }
        "proxy_protocol_v2_require_tls" if line.flag()? => {
            "the header's TLS fields are not read; have the proxy refuse plain connections"
        }

        "psk_hint" => "there is no TLS-PSK; use certificates or passwords",
        "tls_keyform" if line.word() == "pem" => return Ok(None),
        "tls_engine" | "tls_keyform" => "there are no engines; put the key in a PEM file",
        _ => return Ok(None),
    }))
}

/// Whether the line loads the plugin of this name, which is one of those that come with Mosquitto.
pub fn is_plugin(line: &Directive, name: &str) -> bool {
    line.is_among("plugin global_plugin") && line.names_file(name)
}

fn lists_every_version(line: &Directive) -> Result<bool, Error> {
    let listed = Vec::from_iter(line.text()?.split([',', ' ', '\t']));
    Ok(["3", "4", "5"].iter().all(|version| listed.contains(version)))
}
