//! The engine on a simulated disk, with a simulated clock and model clients.

mod arrival;
mod bridges;
mod checkers;
mod client;
mod faulty_disk;
mod guarantees;
mod history;
mod interventions;
mod label;
mod link;
mod node;
mod queues;
mod quiet;
mod races;
mod repair;
mod retained;
mod routes;
mod script;
mod seeds;
mod world;

use seeds::seeds;
