//! The directives that become `[limits]`.

use keelmq::Config;
use toml::Value;

use super::directive::Directive;
use super::draft::Draft;
use super::error::Error;

const MIN_PACKET_BYTES: i64 = 32;
const MAX_PACKET_BYTES: i64 = 256 << 20;

/// What a packet may have besides its payload, when a limit on one becomes a limit on the other.
const ENVELOPE_BYTES: i64 = 4 << 10;

/// Sets Mosquitto's defaults where they differ from KeelMQ's, and lose nothing. Only from 2.1 on does
/// it limit packets by default.
pub fn set_defaults(draft: &mut Draft) {
    for (key, default) in [("max_packet_size", MAX_PACKET_BYTES), ("max_inflight", 20)] {
        if draft.limits.get(key).is_none() {
            draft.limits.set(key, default);
        }
    }
}

/// Returns whether the line is a limit.
pub fn convert(line: &Directive, draft: &mut Draft) -> Result<bool, Error> {
    // Where Mosquitto has 0 or -1 for no limit.
    let limit = || line.number().map(|number: i64| Some(number).filter(|&it| it > 0));
    match &*line.name {
        "max_packet_size" => {
            let bytes = limit()?.unwrap_or(MAX_PACKET_BYTES);
            if bytes < MIN_PACKET_BYTES {
                draft.notes.differs(line, "limits.max_packet_size is at least 32 bytes");
            }
            limit_packets(draft, line, bytes);
        }
        "message_size_limit" => {
            let payload = limit()?.unwrap_or(MAX_PACKET_BYTES);
            limit_packets(draft, line, payload.saturating_add(ENVELOPE_BYTES));
            if payload < MAX_PACKET_BYTES - ENVELOPE_BYTES {
                let how = "limits.max_packet_size counts whole packets, so it is 4 KiB more; a client \
                           that sends a larger one is disconnected, where Mosquitto dropped the message";
                draft.notes.differs(line, how);
            }
        }
        "max_queued_messages" => limit_queue(draft, line, "max_queue_messages", limit()?),
        "max_queued_bytes" => limit_queue(draft, line, "max_queue_size", limit()?),
        "max_inflight_messages" => {
            set(draft, line, "max_inflight", limit()?.or(Some(u16::MAX.into())));
        }
        "global_max_connections" | "max_connections" => {
            lower(draft, line, "max_connections", limit()?);
        }
        "global_max_clients" => {
            lower(draft, line, "max_connections", limit()?);
            if limit()?.is_some() {
                draft.notes.differs(line, "limits.max_connections counts no offline sessions");
            }
        }
        "max_topic_alias" => set(draft, line, "max_topic_aliases", Some(line.number::<i64>()?)),
        "max_keepalive" => {
            set(draft, line, "max_keep_alive", limit()?);
            if limit()?.is_some_and(|secs| secs < u16::MAX.into()) {
                draft.notes.differs(line, "an MQTT 3 client with a longer keepalive is let in");
            }
        }
        "queue_qos0_messages" => set(draft, line, "queue_qos0", line.flag()?.then_some(true)),
        "persistent_client_expiration" => {
            set(draft, line, "max_session_expiry", Some(expiration(line)?));
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Sets a key, if there is a value and the key's range has it.
fn set(draft: &mut Draft, line: &Directive, key: &'static str, value: Option<impl Into<Value>>) {
    let Some(value) = value.map(Into::into) else { return };
    match Config::from_toml(&format!("limits.{key} = {value}")) {
        Ok(_) => draft.limits.set(key, value),
        Err(_) => draft.notes.left_out(line, &format!("out of range for limits.{key}")),
    }
}

/// For a key that several directives lead to, of which the lowest holds.
fn lower(draft: &mut Draft, line: &Directive, key: &'static str, value: Option<i64>) {
    let known = draft.limits.get(key).and_then(Value::as_integer);
    set(draft, line, key, value.into_iter().chain(known).min());
}

fn limit_packets(draft: &mut Draft, line: &Directive, bytes: i64) {
    lower(draft, line, "max_packet_size", Some(bytes.clamp(MIN_PACKET_BYTES, MAX_PACKET_BYTES)));
}

/// Keeps only a cap that the config states, since Mosquitto's default cap drops messages unasked.
fn limit_queue(draft: &mut Draft, line: &Directive, key: &'static str, cap: Option<i64>) {
    set(draft, line, key, cap);
    set(draft, line, "queue_overflow", cap.and(Some("drop-newest")));
}

fn expiration(line: &Directive) -> Result<String, Error> {
    let units = [
        ('s', 1, "s"),
        ('h', 1, "h"),
        ('d', 1, "d"),
        ('w', 7, "d"),
        ('m', 30, "d"),
        ('y', 365, "d"),
    ];
    let convert = |(suffix, factor, unit): (char, u64, &str)| {
        let count: u32 = line.word().strip_suffix(suffix)?.parse().ok()?;
        Some(format!("{}{unit}", u64::from(count) * factor))
    };
    units.into_iter().find_map(convert).ok_or_else(|| line.error("must be a time such as 14d"))
}
