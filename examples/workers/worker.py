"""Takes numbers from jobs/ID, and publishes their prime factors to results/ID.

Start as many as you like, each under a name of its own. A job that is not a number crashes its
worker, so the broker gives it to the next, and after three tries makes it a dead letter.
"""

import argparse

from paho.mqtt.client import Client, ConnectFlags, MQTTMessage, MQTTv5
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode


def factors(number: int) -> list[int]:
    found: list[int] = []
    divisor = 2
    while divisor * divisor <= number:
        if number % divisor == 0:
            found.append(divisor)
            number //= divisor
        else:
            divisor += 1
    return [*found, number]


class Worker:
    def __init__(self, name: str) -> None:
        # The jobs that are done, by the packet id of their result.
        self.done: dict[int, MQTTMessage] = {}
        self.client = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTv5, manual_ack=True)
        self.client.on_connect = self.on_connect
        self.client.on_message = self.on_job
        self.client.on_publish = self.on_result_stored

    def run(self, host: str, port: int) -> None:
        session = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        # The group keeps its backlog for as long as some member has a session.
        session.SessionExpiryInterval = 7 * 24 * 3600
        # What this worker has no room for stays with the broker, for the others.
        session.ReceiveMaximum = 4
        self.client.connect(host, port, clean_start=False, properties=session)
        self.client.loop_forever()

    def on_connect(
        self, client: Client, _data: object, _flags: ConnectFlags, reason: ReasonCode, _more: object
    ) -> None:
        if reason.is_failure:
            raise SystemExit(f"the broker refused the connection: {reason}")
        # What the last connection left unacknowledged has gone back to the group.
        self.done.clear()
        client.subscribe("$share/workers/jobs/+", qos=1)

    def on_job(self, client: Client, _data: object, job: MQTTMessage) -> None:
        result = " ".join(map(str, factors(int(job.payload))))
        sent = client.publish("results/" + job.topic.removeprefix("jobs/"), result, qos=1)
        self.done[sent.mid] = job

    def on_result_stored(
        self, client: Client, _data: object, mid: int, reason: ReasonCode, _more: object
    ) -> None:
        """Acknowledges a job only now, so that no crash can lose both it and its result."""
        if reason.is_failure:
            raise SystemExit(f"the broker refused a result: {reason}")
        if job := self.done.pop(mid, None):
            client.ack(job.mid, job.qos)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the client id")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=1883)
    arguments = parser.parse_args()
    Worker(arguments.name).run(arguments.host, arguments.port)


if __name__ == "__main__":
    main()
