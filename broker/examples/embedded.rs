//! Runs a broker inside another program, until Enter is pressed.

use keelmq::{Broker, Config};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let config =
        Config::from_toml("[[listeners]]\nbind = '127.0.0.1:0'\n[admin]\nenabled = false")?;
    let broker = Broker::start(config)?;
    println!("MQTT is on {}. Press Enter to stop.", broker.listeners()[0]);
    std::io::stdin().read_line(&mut String::new())?;
    Ok(broker.shutdown()?)
}
