//! The benchmark and the durability suite, against a real Mosquitto.

mod bench;
mod checker;
mod durability;
mod mosquitto;
mod proxy;
