//! An imported config allows nothing that a real Mosquitto refuses on the original.

mod generator;
mod probe;
mod site;

use std::collections::BTreeSet;

use fastrand::Rng;

use self::probe::{Action, Attempt, Outcome};
use self::site::{Credentials, Site};

const DEFAULT_SEEDS: u64 = 16;

/// `KEELMQ_SEED` picks the first seed and `KEELMQ_SEEDS` how many are run.
#[tokio::test]
async fn generated_configs_allow_nothing_that_mosquitto_refuses() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let first = number("KEELMQ_SEED");
    let seeds = number("KEELMQ_SEEDS").unwrap_or(if first.is_some() { 1 } else { DEFAULT_SEEDS });
    let (credentials, mut tally) = (Credentials::new(), Tally::default());
    for seed in (first.unwrap_or(0)..).take(seeds as usize) {
        println!("KEELMQ_SEED={seed}");
        let (mut site, mut rng) = (Site::new(&credentials), Rng::with_seed(seed));
        generator::generate(&mut site, &mut rng);
        let visitors = probe::visitors(site.listeners(), &mut rng);
        match site.compare(&visitors).await {
            Ok(comparison) => tally.add(&comparison),
            // Mosquitto 2.1 takes fewer configs than 2.0.
            Err(log) => println!("Mosquitto refuses this config:\n{log}"),
        }
    }
    println!("{tally:?}");
    // A few seeds, as in a replay, are too few for shares.
    if seeds >= DEFAULT_SEEDS {
        tally.assert_that_much_was_compared(seeds);
    }
}

#[tokio::test]
async fn allow_anonymous_in_a_later_file_does_not_open_the_listener_of_an_earlier_one() {
    let credentials = Credentials::new();
    let mut site = Site::new(&credentials);
    let port = site.add_port();
    site.write("m.conf", "user root\nper_listener_settings true\ninclude_dir conf.d\n");
    site.write("conf.d/a.conf", &format!("listener {port} 127.0.0.1\npassword_file passwd0\n"));
    site.write("conf.d/b.conf", "allow_anonymous true\n");
    let visitors = probe::visitors(1, &mut Rng::with_seed(0));
    let Comparison { keelmq, notes, .. } = site.compare(&visitors).await.unwrap();

    let admitted = keelmq.allowed.iter().map(|it| it.visitor.user);
    assert_eq!(BTreeSet::from_iter(admitted), [Some("ann"), Some("bob"), Some("root")].into());
    assert!(notes.contains("b.conf:1: allow_anonymous: not carried over"), "{notes}");
}

#[tokio::test]
async fn a_name_on_a_listener_without_passwords_does_not_gain_the_rights_of_anonymous_clients() {
    let credentials = Credentials::new();
    let mut site = Site::new(&credentials);
    let [open, closed] = [site.add_port(), site.add_port()];
    let conf = format!(
        "user root\nper_listener_settings true\n\
         listener {open} 127.0.0.1\nallow_anonymous true\nacl_file acl0\n\
         listener {closed} 127.0.0.1\npassword_file passwd0\nacl_file acl0\n"
    );
    site.write("m.conf", &conf);
    site.write("acl0", "topic readwrite home/#\nuser ann\ntopic read home/#\n");
    let visitors = probe::visitors(2, &mut Rng::with_seed(0));
    let Comparison { keelmq, notes, .. } = site.compare(&visitors).await.unwrap();

    let who = |action| {
        let allowed = keelmq.allowed.iter().filter(|it| it.action == action);
        let name = |it: &Attempt| it.visitor.user.filter(|name| !name.is_empty());
        BTreeSet::from_iter(allowed.map(|it| (it.visitor.listener, name(it))))
    };
    assert_eq!(who(Action::Publish("home/lamp")), [(0, None)].into());
    assert_eq!(who(Action::ReceiveRetained("home/lamp")), [(0, None), (1, Some("ann"))].into());
    assert!(notes.contains("m.conf:5: acl_file: differs"), "{notes}");
}

/// What both brokers did on the listeners that were imported.
struct Comparison {
    listeners: usize,
    imported_listeners: usize,
    keelmq: Outcome,
    mosquitto: Outcome,
    notes: String,
}

#[derive(Debug, Default)]
struct Tally {
    configs: u64,
    listeners: usize,
    imported_listeners: usize,
    connects: Counts,
    publishes: Counts,
    receives: Counts,
}

#[derive(Debug, Default)]
struct Counts {
    allowed_by_mosquitto: usize,
    allowed_by_keelmq: usize,
    refused_by_both: usize,
}

impl Tally {
    fn add(&mut self, comparison: &Comparison) {
        let Comparison { keelmq, mosquitto, .. } = comparison;
        self.configs += 1;
        self.listeners += comparison.listeners;
        self.imported_listeners += comparison.imported_listeners;
        for it in &mosquitto.allowed {
            self.counts(it).allowed_by_mosquitto += 1;
        }
        for it in &keelmq.allowed {
            self.counts(it).allowed_by_keelmq += 1;
        }
        for it in keelmq.refused.intersection(&mosquitto.refused) {
            self.counts(it).refused_by_both += 1;
        }
    }

    fn counts(&mut self, it: &Attempt) -> &mut Counts {
        match it.action {
            Action::Connect => &mut self.connects,
            Action::Publish(_) | Action::PublishAtQos2(_) => &mut self.publishes,
            Action::ReceiveRetained(_) | Action::ReceiveLive(_) => &mut self.receives,
        }
    }

    /// An import that holds everything back, or a broker that refuses everyone, must not pass.
    fn assert_that_much_was_compared(&self, seeds: u64) {
        assert!(self.configs * 2 >= seeds, "Mosquitto has refused most configs");
        assert!(self.imported_listeners * 2 >= self.listeners, "most listeners were held back");
        for counts in [&self.connects, &self.publishes, &self.receives] {
            assert!(counts.allowed_by_keelmq as u64 >= seeds, "{counts:?}");
            assert!(counts.refused_by_both as u64 >= seeds, "{counts:?}");
            assert!(counts.allowed_by_keelmq * 2 >= counts.allowed_by_mosquitto, "{counts:?}");
        }
    }
}
