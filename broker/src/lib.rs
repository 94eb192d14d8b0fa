//! An MQTT broker whose acknowledgement means stored.
