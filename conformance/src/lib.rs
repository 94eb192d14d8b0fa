//! Black-box suites and a benchmark for any MQTT broker.
