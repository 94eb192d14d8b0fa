//! `keelmq check`.

use std::io::{self, Write};
use std::path;

use keelmq::Config;

use crate::error::Error;
use crate::logging;

pub fn check(config: &Config) -> Result<(), Error> {
    let _log = logging::Logger::start(&config.log);
    config.check()?;
    summarise(config, &mut io::stdout()).map_err(Error::Output)
}

fn summarise(config: &Config, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "The config is valid.")?;
    for listener in &config.listeners {
        writeln!(out, "  {:6} {}", listener.scheme(), listener.bind)?;
    }
    if config.admin.enabled {
        writeln!(out, "  admin  {}", config.admin.bind)?;
    }
    writeln!(out, "  data   {}", path::absolute(&config.node.data_dir)?.display())
}
