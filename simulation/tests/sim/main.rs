//! Random runs, and races whose order of events a script sets.

mod guarantees;
