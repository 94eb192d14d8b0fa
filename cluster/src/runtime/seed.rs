//! Seeds from the operating system, for the parts that draw random numbers.

pub(super) fn seed() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}
