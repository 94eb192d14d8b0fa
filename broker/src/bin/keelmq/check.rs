//! `keelmq check`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path;

use keelmq::Config;
use keelmq::config::Bind;

use crate::error::Error;
use crate::logging;

pub fn check(config: &Config) -> Result<(), Error> {
    let _log = logging::Logger::start(&config.log);
    config.check()?;
    summarise(config, &config.listener_addresses()?, &mut io::stdout()).map_err(Error::Output)
}

fn summarise(
    config: &Config,
    addresses: &[Vec<SocketAddr>],
    out: &mut impl Write,
) -> io::Result<()> {
    writeln!(out, "The config is valid.")?;
    for (listener, addresses) in config.listeners.iter().zip(addresses) {
        write!(out, "  {:6} {}", listener.scheme(), listener.bind)?;
        if let Some(interface) = &listener.interface {
            write!(out, " on {interface}")?;
        }
        if listener.interface.is_some() || matches!(listener.bind, Bind::Host { .. }) {
            let addresses = Vec::from_iter(addresses.iter().map(SocketAddr::to_string));
            write!(out, " ({})", addresses.join(", "))?;
        }
        writeln!(out)?;
    }
    if config.admin.enabled {
        writeln!(out, "  admin  {}", config.admin.bind)?;
    }
    writeln!(out, "  data   {}", path::absolute(&config.node.data_dir)?.display())
}
