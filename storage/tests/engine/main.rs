//! The engine on a simulated disk and clock, driven by requests in a fixed order.

mod bridges;
mod directory;
mod interventions;
mod node;
mod queues;
mod quiet;
mod races;
mod random;
mod repair;
mod retained;
mod routes;
mod running;
mod script;
mod wills;
