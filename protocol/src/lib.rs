//! MQTT 3.1, 3.1.1 and 5, without I/O or a clock.
