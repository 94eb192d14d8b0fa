//! Puts the new config together, and converts the directives of the whole broker.

use std::path::Path;

use keelmq::config::Admin;
use toml::Value;

use super::directive::{self, Directive};
use super::draft::{DisableReason, Draft, Section};
use super::error::Error;
use super::layout::Layout;
use super::listener::Listener;
use super::login::Login;
use super::mount::{Mount, Mounts};
use super::plugin::DynamicSecurity;
use super::{limits, restrictions};

/// From the quietest.
const LOG_LEVELS: [&str; 4] = ["error", "warn", "info", "debug"];

/// Known directives that have no counterpart, and that keep nobody out.
const NO_SUCH_SETTING: &str = "auto_id_prefix enable_control_api log_timestamp_format \
    max_inflight_bytes memory_limit packet_buffer_size retain_expiry_interval retry_interval \
    store_clean_interval websockets_headers_size websockets_log_level";

/// The directives whose paths go into the new config.
const PATHS: &str = "acl_file bridge_cafile bridge_capath bridge_certfile bridge_keyfile cafile \
    certfile crlfile keyfile password_file persistence_location";

/// KeelMQ needs a folder of its own, and Mosquitto's has its store in it.
const DATA_FOLDER: &str = "keelmq";

const LOCAL_ONLY: &str = "With no listener line, only this machine can connect, as in Mosquitto 2. \
    For Mosquitto 1's default, set bind = \"*:1883\".";

const NOBODY_ADMITTED: &str = "A listener has no way to log in, so it admits nobody, as in \
    Mosquitto 2. For Mosquitto 1's default, set auth.allow_anonymous = true.";
const MOUNTED_ROLES: &str = "the plugin's roles have the mount point in their topics, and a tenant's \
    client is judged without it; give this listener's users a tenant, and roles without the prefix";

pub fn convert(lines: &[Directive]) -> Result<Draft, Error> {
    let mut draft = Draft::default();
    let layout = Layout::of(lines, &mut draft.notes)?;
    let is_local_only = layout.is_local_only();
    let Layout { mut listeners, bridges, mut shared, mut disabled_by, .. } = layout;
    directive::drop_replaced(&mut shared);

    let queues_qos0 = shared.iter().find(|line| line.name == "queue_qos0_messages");
    let queues_qos0 = queues_qos0.map_or(Ok(false), |line| line.flag())?;

    let plugin = DynamicSecurity::find(lines);
    let mut login = Login::take(&mut shared, &plugin)?;
    login.allows_anonymous.get_or_insert(is_local_only);
    login.leave_to_plugin(Login::NOBODY, &mut draft.notes);
    // This is Mosquitto's default, so stating it must not disable a listener either.
    if let Some(line) = directive::take(&mut shared, "check_retain_source")
        && line.flag()?
        && lines.iter().any(|line| line.name == "acl_file")
    {
        let why = "a retained message stays when its publisher loses the right to its topic; \
                   delete such messages when you narrow the ACL";
        draft.notes.left_out(line, why);
    }
    if let [only] = &mut listeners[..] {
        shared.extend(["max_connections", "max_topic_alias"].iter().flat_map(|it| only.take(it)));
    }
    for line in shared {
        disabled_by.extend(convert_shared(line, &mut draft)?);
    }
    limits::set_defaults(&mut draft);
    let Converted { admits_nobody, mounts } =
        convert_listeners(listeners, (login, &plugin), &disabled_by, &mut draft)?;
    for bridge in bridges {
        draft.bridges.push(bridge.convert(queues_qos0, &mounts, &mut draft.notes)?);
    }
    move_admin_aside(&mut draft);
    for line in lines.iter().filter(|line| line.has_windows_path() && line.is_among(PATHS)) {
        draft.notes.differs(line, "this is a path on Windows; replace it with one on this machine");
    }
    if is_local_only {
        draft.notes.remark(LOCAL_ONLY);
    } else if admits_nobody && !lines.iter().any(|line| line.name.ends_with("allow_anonymous")) {
        draft.notes.remark(NOBODY_ADMITTED);
    }
    Ok(draft)
}

/// What the enabled listeners come to.
#[derive(Default)]
struct Converted {
    admits_nobody: bool,
    mounts: Vec<Mount>,
}

/// `shared` and `disabled_by` apply to every listener.
fn convert_listeners<'a>(
    mut listeners: Vec<Listener<'a>>,
    (shared, plugin): (Login<'a>, &DynamicSecurity<'a>),
    disabled_by: &[DisableReason],
    draft: &mut Draft,
) -> Result<Converted, Error> {
    let mount_lines = Vec::from_iter(listeners.iter_mut().map(|it| it.take("mount_point")));
    let mounts = Mounts::of(mount_lines.iter().flatten().copied())?;
    let (mut parts, notes) = (Vec::new(), &mut draft.notes);
    for (mut listener, line) in listeners.into_iter().zip(mount_lines) {
        let mut own = Login::take(&mut listener.directives, plugin)?;
        own.leave_to_plugin(shared, notes);
        let mut keys = listener.convert(notes)?;
        let mut disabled_by = [disabled_by, &listener.disabled_by].concat();
        if let Some(line) = own.or(shared).plugin {
            disabled_by.extend(plugin.note(line, notes)?);
        }
        let mount = line.and_then(|line| Some((mounts.get(line)?, line)));
        if let Some((mount, line)) = mount {
            keys.set("tenant", &*mount.tenant);
            disabled_by.extend(mounts.check(mount, line, notes));
            disabled_by.extend(own.or(shared).plugin.map(|_| notes.disable(line, MOUNTED_ROLES)));
        }
        draft.listeners.push(Section { keys, disabled_by });
        parts.push((own, mount));
    }
    // If every listener is disabled, the logins are commented out with them. A listener that the
    // operator adds, or the default one, then admits nobody until it is configured to.
    let is_any_enabled = draft.has_enabled_listener();
    if is_any_enabled { shared } else { Login::NOBODY }.write_shared(&mut draft.auth)?;
    let (mut converted, notes) = (Converted::default(), &mut draft.notes);
    for (Section { keys, disabled_by }, (own, mount)) in draft.listeners.iter_mut().zip(parts) {
        let login = own.or(shared);
        if is_any_enabled { own } else { login }.write_own(keys)?;
        login.refuse_unchecked_names(keys, notes);
        login.admit_only_stored_users(keys);
        converted.admits_nobody |= disabled_by.is_empty() && login.admits_nobody(keys);
        let Some((mount, line)) = mount else { continue };
        login.acl_file.map_or(Ok(()), |acl_file| mount.name_acl_file(acl_file, keys, notes))?;
        if disabled_by.is_empty() {
            mount.note(line, notes);
            converted.mounts.push(mount.clone());
        }
    }
    Ok(converted)
}

/// Devices know their listener's port, so the admin API gives way if it would have the same.
fn move_admin_aside(draft: &mut Draft) {
    let binds = draft.listeners.iter().filter_map(|listener| listener.keys.get("bind")?.as_str());
    let ports =
        Vec::from_iter(binds.filter_map(|bind| bind.rsplit_once(':')?.1.parse::<u16>().ok()));
    let mut bind = Admin::default().bind;
    let usual = bind.port();
    if let Some(port) = (usual..=u16::MAX).find(|port| !ports.contains(port))
        && port != usual
    {
        bind.set_port(port);
        draft.admin.set("bind", bind.to_string());
        draft.notes.remark(&format!("A listener has port {usual}, so the admin API is at {bind}."));
    }
}

/// Returns a reason to disable every listener, if none is safe without this line.
fn convert_shared(line: &Directive, draft: &mut Draft) -> Result<Option<DisableReason>, Error> {
    if let Some(why) = restrictions::unsupported(line)? {
        return Ok(Some(draft.notes.disable(line, why)));
    }
    match &*line.name {
        "sys_interval" => draft.node.set("sys_interval", format!("{}s", line.number::<u16>()?)),
        "persistence_location" => {
            let folder = Path::new(&line.path()?).join(DATA_FOLDER);
            draft.node.set("data_dir", &*folder.to_string_lossy());
        }
        "clientid_prefixes" => draft.auth.set("client_id_prefixes", vec![line.text()?]),
        "log_type" => log_type(line, draft),
        _ if limits::convert(line, draft)? => {}
        _ => return leave_out(line, draft),
    }
    Ok(None)
}

/// Says nothing of a directive that asks for what the broker does anyway.
fn leave_out(line: &Directive, draft: &mut Draft) -> Result<Option<DisableReason>, Error> {
    let name = &*line.name;
    let why = match name {
        "persistence" | "retained_persistence" | "log_timestamp" | "set_tcp_nodelay" => {
            match line.flag()? {
                true => return Ok(None),
                false => "this is always on",
            }
        }
        "allow_duplicate_messages" | "connection_messages" | "upgrade_outgoing_qos"
            if !line.flag()? =>
        {
            return Ok(None);
        }
        "allow_duplicate_messages" => "a client gets one copy, however many of its filters match",
        "upgrade_outgoing_qos" => {
            "a message is never sent at a higher QoS than it was published at"
        }
        "log_dest" if line.word() == "stderr" => return Ok(None),
        "log_dest" | "log_facility" => "logs go to standard error",
        "connection_messages" => "log.level = \"debug\" shows each connection",
        "persistence_file" => "pass that file to `keelmq import --data`",
        "autosave_interval" | "autosave_on_changes" => "all is stored before it is acknowledged",
        "pid_file" | "user" => "leave this to the service manager",
        "include_dir" => "only the main file may include others",
        // These count only together with a psk_hint or a plugin, which disable their listeners.
        "psk_file" => "there is no TLS-PSK",
        "plugin_load" | "auth_plugin_deny_special_chars" => "there are no plugins",
        _ if name.starts_with("plugin_opt_") || name.starts_with("auth_opt_") => {
            "there are no plugins"
        }
        _ if line.is_among(restrictions::SETTINGS) => return Ok(None),
        _ if line.is_among(NO_SUCH_SETTING) => "there is no such setting",
        _ => return Ok(Some(draft.notes.disable(line, restrictions::UNKNOWN))),
    };
    draft.notes.left_out(line, why);
    Ok(None)
}

/// The most verbose of the types sets the level.
fn log_type(line: &Directive, draft: &mut Draft) {
    let rank = match line.word() {
        "none" | "error" => 0,
        "warning" => 1,
        "notice" | "information" => 2,
        "debug" | "all" => 3,
        _ => return draft.notes.left_out(line, "log.level has no such type"),
    };
    let known = draft.log.get("level").and_then(Value::as_str);
    let known = LOG_LEVELS.iter().position(|&level| Some(level) == known);
    draft.log.set("level", LOG_LEVELS[rank.max(known.unwrap_or(0))]);
}
