//! `KEELMQ_SEED` picks the first seed and `KEELMQ_SEEDS` how many are run.

use fastrand::Rng;

/// The seeds to run. Each is printed, so a failure's output ends with its own.
pub fn seeds(default_count: u64) -> impl Iterator<Item = u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("KEELMQ_SEED");
    let count = number("KEELMQ_SEEDS").unwrap_or(if first.is_some() { 1 } else { default_count });
    (first.unwrap_or(0)..).take(count as usize).inspect(|seed| println!("KEELMQ_SEED={seed}"))
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
