//! With default settings, a bridge finds out what its upstream does not take, and does without.

use keelmq_conformance::wire::{Packet, Property, Version};
use serde_json::json;

use crate::harness::{Broker, Stop, each, message, messages, number, pairs};
use crate::report::Report;
use crate::site::*;
use crate::stand_in::Verdict::{self, Code, Disconnect, HangUp, Ignore};
use crate::stand_in::{Rules, StandIn, connects, is_retained, needs_qos2};

const STATE_THERE: &str = "remote_state_topic = 'state'";

fn refusing_sessions(verdict: Verdict) -> Rules {
    Rules::judging(move |it| connects(it, |it| !it.clean_start).then_some(verdict))
}

#[test]
fn an_upstream_that_refuses_sessions_gets_the_queue_and_each_retained_value_once() {
    let cases = [("", Code(0x87)), ("", HangUp), (V311, Code(2)), ("clean_session = true", Ignore)];
    each(cases, async |(more, verdict)| {
        let hub = StandIn::start(Rules::judging(|_| Some(HangUp)));
        let mut edge = Broker::start(&bridge(hub.address, &format!("{BOTH}\n{more}"))).await;
        edge.publish(messages("t/a", 2, 0..10).map(|it| it.retain())).await;
        edge.stop(Stop::Kill).await;
        hub.state().rules = refusing_sessions(verdict);
        edge.resume().await;
        let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
        let adapted = if verdict == Ignore { json!([]) } else { json!(["clean session"]) };
        assert_eq!(report["adapted"], adapted);

        // Neither a new link nor a restart takes the new session for a loss.
        hub.cut();
        hub.until("the next link to subscribe", |it| it.filters.len() == 2).await;
        edge.publish([message("t/a", 1, 10)]).await;
        edge.drained().await;
        edge.restart(Stop::Term).await;
        edge.publish([message("t/a", 1, 11)]).await;
        let arrived = Vec::from_iter(hub.numbers("t/a", 12).await.iter().map(number));
        assert_eq!(arrived, Vec::from_iter(0..12));
        assert!(edge.lines_with(&["has lost the bridge's session"]).is_empty());
        assert_eq!(hub.state().filters.len(), 3, "each link subscribes");
    });
}

#[tokio::test]
async fn a_released_message_that_a_clean_session_may_have_lost_is_published_again() {
    let mut is_first = true;
    let hub = StandIn::start(Rules::judging(move |packet| {
        (matches!(packet, Packet::Pubrel(_)) && std::mem::take(&mut is_first)).then_some(HangUp)
    }));
    let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\nclean_session = true"))).await;
    edge.publish([message("t/a", 2, 0)]).await;
    assert_eq!(edge.drained().await.dropped, 0);
    assert_eq!(hub.numbers("t/a", 1).await.len(), 2);
}

#[test]
fn a_session_that_the_upstream_may_hold_is_never_wiped() {
    each(["has had a link", "clean_session = false"], async |case| {
        let has_linked = case == "has had a link";
        let hub =
            StandIn::start(if has_linked { Rules::default() } else { refusing_sessions(HangUp) });
        let more = format!("{BOTH}\n{}", if has_linked { "" } else { case });
        let mut edge = Broker::start(&bridge(hub.address, &more)).await;
        if has_linked {
            edge.until_state("1").await;
            hub.state().rules = refusing_sessions(Code(0x87));
            edge.restart(Stop::Kill).await;
        }
        hub.until("many rounds", |it| it.attempts.len() > 30).await;
        assert!(hub.state().attempts.iter().all(|it| !it.clean_start));
    });
}

#[test]
fn a_refusal_that_passes_costs_no_feature() {
    each(pairs([Code(0x87), HangUp], [1, 3, 6]), async |(verdict, mut refusals): (_, u32)| {
        let hub = StandIn::start(Rules::judging(move |_| {
            refusals = refusals.checked_sub(1)?;
            Some(verdict)
        }));
        let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{STATE_THERE}"))).await;
        edge.until_state("1").await;
        let state = hub.state();
        assert_eq!(state.links.last(), state.attempts.first());
    });
}

#[test]
fn an_upstream_that_is_full_or_unavailable_is_asked_for_no_less() {
    each([("", 0x88), ("", 0x97), (V311, 3)], async |(version, code)| {
        let hub = StandIn::start(refusing_sessions(Code(code)));
        let more = format!("{OUT}\n{STATE_THERE}\n{version}");
        let _edge = Broker::start(&bridge(hub.address, &more)).await;
        hub.until("many rounds", |it| it.attempts.len() > 12).await;
        let state = hub.state();
        assert!(state.attempts.iter().all(|it| *it == state.attempts[0]));
    });
}

#[tokio::test]
async fn the_second_round_asks_for_no_less_than_the_first_has_got() {
    let mut verdicts = [Some(HangUp), None, Some(HangUp), Some(HangUp)].into_iter();
    let hub = StandIn::start(Rules::judging(move |packet| {
        connects(packet, |_| true).then(|| verdicts.next())??
    }));
    let edge = Broker::start(&bridge(hub.address, OUT)).await;
    edge.until_state("1").await;
    let state = hub.state();
    assert_eq!((state.attempts.len(), state.links.last()), (5, state.attempts.first()));
}

#[test]
fn a_fallback_is_tried_before_the_session_or_the_will_is_given_up() {
    each([true, false], async |has_working_fallback| {
        let first = StandIn::start(refusing_sessions(HangUp));
        let judge = move |_: &_| (!has_working_fallback).then_some(HangUp);
        let second = StandIn::start(Rules::judging(judge));
        let more = format!("{OUT}\n{STATE_THERE}\nfallback_urls = ['mqtt://{}']", second.address);
        let edge = Broker::start(&bridge(first.address, &more)).await;
        edge.until_state("1").await;
        let state = first.state();
        assert_eq!(state.attempts.len() == 4, has_working_fallback);
        assert_eq!(state.links.is_empty(), has_working_fallback);
    });
}

#[test]
fn an_upstream_that_refuses_user_properties_still_gets_mqtt_5_at_one_connect_a_second() {
    each([Code(0x83), Code(0x82), HangUp], async |verdict| {
        let judge =
            move |it: &_| connects(it, |it| !it.properties.user().is_empty()).then_some(verdict);
        let hub = StandIn::start(Rules { limits_connects: true, ..Rules::judging(judge) });
        let edge = Broker::start(&hub.bridge(OUT)).await;
        edge.until_state("1").await;
        let attempts = hub.state().attempts.len();
        hub.cut();
        edge.publish([message("t/a", 1, 0)]).await;
        let report = edge.bridge_where("hub", |it| it["connects"] == 2 && it["queued"] == 0).await;
        assert_eq!(report["adapted"], json!(["no broker id"]));
        let state = hub.state();
        assert!(state.links.iter().all(|it| it.version == Version::V5 && !it.clean_start));
        assert_eq!((attempts, state.attempts.len()), (4, 5), "the next link needs one attempt");
    });
}

#[test]
fn an_upstream_without_retained_messages_gets_everything() {
    let cases = [
        (STATE_THERE, Code(0x9A), HangUp),
        ("remote_state_topic = 'state'\nprotocol_version = '3.1.1'", HangUp, HangUp),
        ("", Ignore, Disconnect(0x9A)),
        ("", Ignore, Code(0x9A)),
    ];
    each(cases, async |(more, of_will, of_publish)| {
        let hub = StandIn::start(Rules::judging(move |packet| {
            let has_retained_will = connects(packet, |it| it.will.iter().any(|will| will.retain));
            has_retained_will.then_some(of_will).or(is_retained(packet).then_some(of_publish))
        }));
        let topics = "topics = [{ filter = 't/#' }]";
        let edge = Broker::start(&bridge(hub.address, &format!("{topics}\n{more}"))).await;
        edge.publish(messages("t/a", 1, 0..30).map(|it| it.retain())).await;
        let arrived = Vec::from_iter(hub.numbers("t/a", 30).await.iter().map(number));
        assert_eq!(arrived, Vec::from_iter(0..30));
        let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
        assert_eq!((&report["adapted"], &report["dropped"]), (&json!(["no retain"]), &json!(0)));
        let has_state = hub.state().taken.iter().any(|it| it.topic == "state");
        assert_eq!(has_state, more.contains(STATE_THERE));
    });
}

/// Over MQTT 3.1.1 that is also how a full upstream answers.
#[tokio::test]
async fn hang_ups_on_a_retained_message_name_the_setting_and_cost_no_flag() {
    let hub = StandIn::start(Rules::judging(|packet| is_retained(packet).then_some(HangUp)));
    let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{V311}"))).await;
    edge.publish([message("t/a", 1, 0).retain()]).await;
    edge.logged(&["set forward_retain = false"]).await;
    let links = hub.state().links.len();
    hub.until("further links", |it| it.links.len() > links + 2).await;
    hub.state().rules = Rules::default();
    assert_eq!(Vec::from_iter(hub.numbers("t/a", 1).await.iter().map(|it| it.retain)), [true]);
}

#[tokio::test]
async fn a_retained_will_that_is_refused_without_a_cause_costs_no_message_its_flag() {
    let hub = StandIn::start(Rules::judging(|packet| {
        connects(packet, |it| it.will.iter().any(|will| will.retain)).then_some(Code(0x87))
    }));
    let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{STATE_THERE}"))).await;
    edge.publish([message("t/a", 1, 0).retain()]).await;
    assert!(hub.numbers("t/a", 1).await[0].retain);
    let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
    assert_eq!(report["adapted"], json!(["state not retained"]));
}

#[tokio::test]
async fn qos_2_comes_back_if_the_upstream_was_only_stalled() {
    let mut is_stalled = true;
    let hub = StandIn::start(Rules::judging(move |packet| {
        is_stalled &= !matches!(packet, Packet::Publish(it) if it.qos == 1);
        (is_stalled && needs_qos2(packet)).then_some(Ignore)
    }));
    let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{V311}"))).await;
    edge.publish([message("t/a", 2, 0)]).await;
    hub.numbers("t/a", 1).await;
    edge.bridge_where("hub", |it| it["queued"] == 0 && it["adapted"] == json!([])).await;
    edge.publish([message("t/a", 2, 1)]).await;
    assert_eq!(hub.numbers("t/a", 2).await.last().unwrap().qos, 2);
}

#[test]
fn a_will_is_cut_down_to_what_the_upstream_takes() {
    each([(0x9B, Some(0)), (0x90, None), (0x83, None)], async |(code, will_qos)| {
        let hub = StandIn::start(Rules::judging(move |packet| {
            connects(packet, |it| it.will.iter().any(|will| Some(will.qos) != will_qos))
                .then_some(Code(code))
        }));
        let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{STATE_THERE}"))).await;
        edge.publish([message("t/a", 1, 0).retain()]).await;
        assert!(hub.numbers("t/a", 1).await[0].retain);
        // A `1` that no will ever takes back would mislead.
        let has_state = hub.state().taken.iter().any(|it| it.topic == "state");
        assert_eq!(has_state, will_qos.is_some());
        assert_eq!(edge.bridges(&[]).await.contains("no will"), will_qos.is_none());
    });
}

#[test]
fn a_state_message_on_which_the_upstream_hangs_up_blocks_nothing() {
    each([true, false], async |takes_it_unretained| {
        let hub = StandIn::start(Rules::judging(move |packet| {
            let is_state = matches!(packet, Packet::Publish(it) if it.topic == "state");
            (is_state && (is_retained(packet) || !takes_it_unretained)).then_some(HangUp)
        }));
        let edge = Broker::start(&bridge(hub.address, &format!("{OUT}\n{STATE_THERE}"))).await;
        edge.publish([message("t/a", 1, 0).retain()]).await;
        assert!(hub.numbers("t/a", 1).await[0].retain);
        let will = hub.state().links.last().unwrap().will.clone();
        assert_eq!(will.map(|it| it.retain), takes_it_unretained.then_some(false));
    });
}

#[test]
fn an_upstream_without_qos_2_gets_qos_1_at_one_connect_a_second() {
    let cases = [("announces it", Ignore), ("5", Disconnect(0x9B)), ("3", Ignore), ("3", HangUp)];
    each(pairs(cases, [OUT, BOTH]), async |((kind, verdict), topics)| {
        let mut rules = Rules::judging(move |packet| {
            let is_too_new = kind == "3" && connects(packet, |it| it.version == Version::V5);
            is_too_new.then_some(HangUp).or(needs_qos2(packet).then_some(verdict))
        });
        (rules.limits_connects, rules.hangs_up_on_bridge_bit) = (true, true);
        rules.announces.extend((kind == "announces it").then_some(Property::MaximumQos(1)));
        let hub = StandIn::start(rules);
        let edge = Broker::start(&hub.bridge(topics)).await;
        edge.publish(messages("t/a", 2, 0..5)).await;
        hub.until("a link", |it| !it.links.is_empty()).await;
        let arrived =
            Vec::from_iter(hub.numbers("t/a", 5).await.iter().map(|it| (number(it), it.qos)));
        assert_eq!(arrived, [0, 1, 2, 3, 4].map(|number| (number, 1)));
        let report = edge.bridge_where("hub", |it| it["queued"] == 0).await;
        assert_eq!((&report["adapted"], &report["dropped"]), (&json!(["QoS 1"]), &json!(0)));
        assert_eq!(hub.state().filters.contains(&("t/#".into(), 1)), topics == BOTH);
        assert!(kind != "announces it" || hub.state().attempts.len() == 1);
    });
}

#[test]
fn many_filters_fit_five_subscribes_of_eight_unless_packets_are_small() {
    each([(Some(5), 1000), (None, 60)], async |(max_subscribes, max_bytes)| {
        let mut rules = Rules::judging(|packet| {
            matches!(packet, Packet::Subscribe(it) if it.filters.len() > 8).then_some(HangUp)
        });
        rules.max_subscribes = max_subscribes;
        rules.announces.push(Property::MaximumPacketSize(max_bytes));
        let hub = StandIn::start(rules);
        let entries = (0..40).map(|it| format!("{{ filter = 'down/{it}', direction = 'in' }},"));
        let edge =
            Broker::start(&hub.bridge(&format!("topics = [{}]", String::from_iter(entries)))).await;
        edge.until_state("1").await;
        let state = hub.state();
        assert_eq!((state.filters.len(), state.attempts.len()), (40, 1));
    });
}
