"""TLS, tokens, compression and gRPC's refusals, against servers that share no code with ours."""

import unittest

import trustme
from grpc import StatusCode
from programs import Training, cli, trainer
from receiver import PROTOCOLS, Receiver
from servers import new_folder, wait_until

SECRET = "c2VjcmV0LXRva2Vu"


def tls(authority, trusted):
    folder, own = new_folder(), authority.issue_cert("trainer")
    variables = {}
    for option, pem in [
        ("CERTIFICATE", trusted.cert_pem),
        ("CLIENT_CERTIFICATE", own.cert_chain_pems[0]),
        ("CLIENT_KEY", own.private_key_pem),
    ]:
        pem.write_to_path(folder / option)
        variables[f"OTEL_EXPORTER_OTLP_{option}"] = str(folder / option)
    return variables


class Transport(unittest.TestCase):
    def receiver(self, authority=None):
        receiver = Receiver(authority)
        self.addCleanup(receiver.close)
        return receiver

    def train(self, receiver, protocol, steps=2, **variables):
        training = Training(
            trainer(steps),
            OTEL_EXPORTER_OTLP_ENDPOINT=receiver.urls[protocol],
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTEL_EXPORTER_OTLP_HEADERS=f"Authorization=Basic%20{SECRET}",
            **variables,
        )
        self.addCleanup(training.kill)
        return training

    def check_failed(self, training, cause):
        self.assertEqual(training.warnings(), ["export"])
        self.assertIn(cause, training.text())
        self.assertGreater(training.report()["dropped_spans"], 0)
        self.assertNotIn(SECRET, training.log() + training.text())

    def test_a_token_goes_over_tls_with_certificates_on_both_sides(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                authority = trustme.CA()
                receiver = self.receiver(authority)
                training = self.train(
                    receiver,
                    protocol,
                    OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
                    OTEL_RESOURCE_ATTRIBUTES="team=speech%20lab",
                    **tls(authority, trusted=authority),
                ).finish()
                self.assertEqual(training.warnings(), [])
                self.assertTrue(receiver.traces(training.run))
                self.assertEqual(receiver.resources[0]["team"], "speech lab")
                for headers in receiver.headers:
                    self.assertEqual(headers["authorization"], f"Basic {SECRET}")
                    # Python's gRPC does not show how a message was compressed.
                    if protocol != "grpc":
                        self.assertEqual(headers["content-encoding"], "gzip")
                self.assertNotIn(SECRET, training.log() + training.text())

    def test_an_authority_that_the_system_trusts_needs_no_setting(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                authority = trustme.CA()
                receiver, variables = (
                    self.receiver(authority),
                    tls(authority, authority),
                )
                roots = variables.pop("OTEL_EXPORTER_OTLP_CERTIFICATE")
                training = self.train(
                    receiver, protocol, SSL_CERT_FILE=roots, **variables
                )
                self.assertTrue(receiver.traces(training.finish().run))

    def test_a_server_that_is_not_trusted_gets_nothing(self):
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                authority = trustme.CA()
                receiver = self.receiver(authority)
                variables = tls(authority, trusted=trustme.CA())
                training = self.train(receiver, protocol, **variables).finish()
                self.check_failed(training, "certificate")
                self.assertEqual(receiver.headers, [])

    def test_a_refused_token_is_named_as_the_cause_and_not_repeated(self):
        receiver = self.receiver()
        receiver.refusal = StatusCode.UNAUTHENTICATED
        self.check_failed(self.train(receiver, "grpc").finish(), "check the token")

    def test_a_busy_grpc_server_gets_everything_later(self):
        receiver = self.receiver()
        receiver.refusal = StatusCode.UNAVAILABLE
        training = self.train(receiver, "grpc", 10**6, CANDLE_METER_DETAIL="20")
        wait_until(training.wait_for("step", 1).warnings, "a warning")
        receiver.refusal = None
        self.assertEqual(training.interrupt().report()["dropped_spans"], 0)
        owed = [s for s in training.records("step") if "calls" in s or "slow" in s]
        self.assertEqual(len(receiver.traces(training.run)), len(owed))

    def test_nothing_is_sent_when_the_sdk_is_disabled(self):
        receiver = self.receiver()
        training = self.train(
            receiver, "http/protobuf", OTEL_SDK_DISABLED="true"
        ).finish()
        self.assertEqual((receiver.headers, training.warnings()), ([], []))
        self.assertEqual(training.report()["steps"], 2)

    def test_a_proxy_does_not_get_what_is_for_this_machine(self):
        receiver, proxy = self.receiver(), self.receiver()
        training = self.train(
            receiver, "http/protobuf", http_proxy=proxy.urls["http/protobuf"]
        )
        self.assertTrue(receiver.traces(training.finish().run))
        self.assertEqual(proxy.headers, [])

    def test_a_token_goes_only_to_the_collector_that_it_was_set_for(self):
        runs = Training(trainer(steps=2)).finish().folder / "meter-runs"
        own, other = self.receiver(), self.receiver()
        for receiver in [own, other]:
            cli(
                *[
                    "export",
                    runs,
                    "--to",
                    "otlp",
                    "--endpoint",
                    receiver.urls["http/protobuf"],
                ],
                OTEL_EXPORTER_OTLP_ENDPOINT=own.urls["http/protobuf"] + "/otlp",
                OTEL_EXPORTER_OTLP_HEADERS=f"Authorization={SECRET}",
            )
            tokens = {headers.get("authorization") for headers in receiver.headers}
            self.assertEqual(tokens, {SECRET if receiver is own else None})
