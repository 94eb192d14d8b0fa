//! Which listener or bridge each directive belongs to, as Mosquitto decides it.
//!
//! Each file has its own current listener and bridge. An included file starts with the default
//! listener and no bridge, and the main file goes on after `include_dir` with those it had before.

use super::bridge::{self, Bridge};
use super::directive::Directive;
use super::draft::{DisableReason, Notes};
use super::error::Error;
use super::listener::{self, Listener};
use super::restrictions::is_plugin;

/// These belong to the current listener under `per_listener_settings`, and otherwise to all.
const SECURITY: &str = "acl_file allow_anonymous allow_zero_length_clientid auth_plugin \
    auto_id_prefix password_file plugin psk_file";

/// The index of the listener that `port` and `bind_address` declare.
const DEFAULT: usize = 0;

#[derive(Default)]
pub struct Layout<'a> {
    pub listeners: Vec<Listener<'a>>,
    pub bridges: Vec<Bridge<'a>>,
    /// The directives of the whole broker.
    pub shared: Vec<&'a Directive>,
    /// The reasons that disable every listener.
    pub disabled_by: Vec<DisableReason>,
    is_per_listener: bool,
    main: Current,
    included: Current,
}

/// What the next line of one file belongs to.
#[derive(Default)]
struct Current {
    file_number: usize,
    listener: usize,
    bridge: Option<usize>,
    /// `port` or `bind_address` has come since the `listener` line. Mosquitto 2.1 then goes over to
    /// the default listener, and 2.0 does not.
    follows_port: bool,
    /// An included file has added a listener since. Mosquitto may have moved its listeners in
    /// memory to make room, and then writes this file's settings to where they were.
    follows_included_listener: bool,
}

impl<'a> Layout<'a> {
    pub fn of(lines: &'a [Directive], notes: &mut Notes) -> Result<Self, Error> {
        let mut layout = Self { listeners: vec![Listener::default()], ..Self::default() };
        for line in lines {
            layout.assign(line, notes)?;
        }
        if !layout.listeners[DEFAULT].is_declared() && layout.listeners.len() > 1 {
            let why = "no listener line comes before it in this file, so it applies to none";
            for line in layout.listeners.remove(DEFAULT).directives {
                notes.left_out(line, why);
            }
        }
        Ok(layout)
    }

    /// Whether the config declares no listener, so that Mosquitto serves only its own machine.
    pub fn is_local_only(&self) -> bool {
        !self.listeners.iter().any(Listener::is_declared)
    }

    fn assign(&mut self, line: &'a Directive, notes: &mut Notes) -> Result<(), Error> {
        match &*line.name {
            "listener" => self.add_listener(line),
            "port" | "bind_address" => {
                match &*line.name {
                    "port" => self.listeners[DEFAULT].port = Some(line),
                    _ => self.listeners[DEFAULT].host = Some((line, line.word())),
                }
                let current = self.current(line);
                current.follows_port = current.listener != DEFAULT;
            }
            "per_listener_settings" => self.set_per_listener(line, notes)?,
            "connection" => {
                self.current(line).bridge = Some(self.bridges.len());
                self.bridges.push(Bridge::new(line));
            }
            _ if is_plugin(line, "mosquitto_persist_sqlite") => {
                notes.left_out(
                    line,
                    "all is stored anyway; pass its file to `keelmq import --data`",
                );
            }
            _ if line.is_among(listener::DIRECTIVES) => self.add_to_listener(line, notes),
            _ if line.is_among(SECURITY) && self.is_per_listener => {
                self.add_to_listener(line, notes);
            }
            _ if bridge::is_directive(line) => match self.current(line).bridge {
                Some(index) => self.bridges[index].directives.push(line),
                None => return Err(line.error("must follow a connection line in the same file")),
            },
            _ => self.shared.push(line),
        }
        Ok(())
    }

    fn current(&mut self, &Directive { file_number, .. }: &Directive) -> &mut Current {
        if file_number == 0 {
            return &mut self.main;
        }
        if file_number != self.included.file_number {
            self.included = Current { file_number, ..Current::default() };
        }
        &mut self.included
    }

    fn add_listener(&mut self, line: &'a Directive) {
        let listener = self.listeners.len();
        let host = line.words().nth(1).map(|host| (line, host));
        self.listeners.push(Listener { port: Some(line), host, ..Listener::default() });
        if line.file_number != 0 {
            self.main.follows_included_listener = self.listeners[self.main.listener].is_declared();
        }
        let current = self.current(line);
        current.listener = listener;
        (current.follows_port, current.follows_included_listener) = (false, false);
    }

    fn add_to_listener(&mut self, line: &'a Directive, notes: &mut Notes) {
        let Current { listener, follows_port, follows_included_listener, .. } = *self.current(line);
        self.listeners[listener].directives.push(line);
        if follows_port {
            let why = "after port or bind_address, Mosquitto 2.0 and 2.1 give it to different \
                       listeners; use only listener lines, and import again";
            let reason = notes.disable(line, why);
            self.listeners[DEFAULT].disabled_by.push(reason.clone());
            self.listeners[listener].disabled_by.push(reason);
        } else if follows_included_listener {
            let why = "Mosquitto may lose a listener's setting that follows an included listener; \
                       move it above include_dir, and import again";
            self.listeners[listener].disabled_by.push(notes.disable(line, why));
        }
    }

    fn set_per_listener(&mut self, line: &Directive, notes: &mut Notes) -> Result<(), Error> {
        match (self.is_per_listener, line.flag()?) {
            (false, true) => match self.shared.iter().find(|it| it.is_among(SECURITY)) {
                Some(Directive { name, location, .. }) => {
                    return Err(line.error(format!("must come before {name} at {location}")));
                }
                None => self.is_per_listener = true,
            },
            (true, false) => {
                let why = "Mosquitto 2.0 turns it off again here, and 2.1 does not; set it only \
                           once, and import again";
                self.disabled_by.push(notes.disable(line, why));
            }
            _ => {}
        }
        Ok(())
    }
}
