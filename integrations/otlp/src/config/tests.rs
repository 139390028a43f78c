//! Tests of reading the `OTEL_*` variables.

use super::*;

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1";

fn read(variables: &[&str]) -> (Option<Config>, Vec<String>) {
    let lookup = |name: &str| {
        let mut pairs = variables
            .iter()
            .rev()
            .filter_map(|pair| pair.split_once('='));
        Some(pairs.find(|(key, _)| *key == name)?.1.to_owned())
    };
    let (config, mistakes) = Config::read(ExportOptions::default(), &lookup);
    (
        config,
        mistakes.iter().map(VariableError::to_string).collect(),
    )
}

fn destination<P>(route: Option<Route<P>>) -> Option<Box<Destination>> {
    match route? {
        Route::Otlp(destination) => Some(destination),
        Route::Provider(_) => None,
    }
}

/// The URLs for traces and for metrics.
fn urls(variables: &[&str]) -> [Option<String>; 2] {
    let Some(config) = read(variables).0 else {
        return [None, None];
    };
    [destination(config.traces), destination(config.metrics)].map(|to| Some(to?.url.to_string()))
}

#[test]
fn nothing_is_sent_unless_an_endpoint_is_named_and_the_sdk_is_on() {
    for variables in [
        &["OTEL_SERVICE_NAME=x", "OTEL_EXPORTER_OTLP_TIMEOUT=soon"][..],
        &["OTEL_EXPORTER_OTLP_ENDPOINT= "],
        &[ENDPOINT, "OTEL_SDK_DISABLED=TRUE"],
        &[
            ENDPOINT,
            "OTEL_TRACES_EXPORTER=none",
            "OTEL_METRICS_EXPORTER=prometheus",
        ],
    ] {
        assert!(matches!(read(variables), (None, mistakes) if mistakes.is_empty()));
    }
    assert_eq!(
        urls(&[ENDPOINT, "OTEL_TRACES_SAMPLER=parentbased_always_off"])[0],
        None
    );
}

#[test]
fn only_an_endpoint_for_all_signals_gets_their_paths() {
    assert_eq!(
        urls(&[
            "OTEL_EXPORTER_OTLP_ENDPOINT=https://gateway.invalid/otlp/",
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT=http://store.invalid:9/own",
        ]),
        [
            "https://gateway.invalid/otlp/v1/traces",
            "http://store.invalid:9/own"
        ]
        .map(|url| Some(url.into()))
    );
}

#[cfg(feature = "grpc")]
#[test]
fn a_grpc_endpoint_with_no_scheme_is_secure_unless_it_is_said_not_to_be() {
    let bare = [
        "OTEL_EXPORTER_OTLP_ENDPOINT=host.invalid:4317",
        "OTEL_EXPORTER_OTLP_PROTOCOL=GRPC",
    ];
    assert_eq!(
        urls(&bare)[0].as_deref(),
        Some("https://host.invalid:4317/")
    );
    let insecure = [bare[0], bare[1], "OTEL_EXPORTER_OTLP_INSECURE=true"];
    assert_eq!(
        urls(&insecure)[0].as_deref(),
        Some("http://host.invalid:4317/")
    );
}

/// reqwest finds out only at run time whether the TLS configuration is of its own version of rustls.
#[test]
fn an_http_client_is_built_without_installing_a_crypto_provider() {
    let destination = destination(read(&[ENDPOINT]).0.unwrap().traces).unwrap();
    assert!(crate::wire::connect(&destination).is_ok());
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[test]
fn a_token_is_taken_with_its_space_encoded_or_not() {
    for list in [
        "Authorization=Basic%20YQ==",
        " authorization = Basic YQ== ,",
    ] {
        let (config, _) = read(&[ENDPOINT, &format!("OTEL_EXPORTER_OTLP_HEADERS={list}")]);
        assert_eq!(
            destination(config.unwrap().traces).unwrap().headers["authorization"],
            "Basic YQ=="
        );
    }
}

#[test]
fn a_wrong_variable_is_named_without_its_value_and_is_fatal_only_if_it_must_be() {
    for (name, is_fatal) in [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", true),
        ("OTEL_EXPORTER_OTLP_HEADERS", true),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", true),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", true),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", false),
        ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", false),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", false),
        ("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", false),
        ("OTEL_SDK_DISABLED", false),
        ("OTEL_TRACES_EXPORTER", false),
        ("OTEL_BSP_MAX_QUEUE_SIZE", false),
        ("OTEL_TRACES_SAMPLER", false),
        ("OTEL_RESOURCE_ATTRIBUTES", false),
        ("TRACEPARENT", false),
    ] {
        let (config, mistakes) = read(&[ENDPOINT, &format!("{name}=hunter2")]);
        assert_eq!((config.is_none(), mistakes.len()), (is_fatal, 1), "{name}");
        assert!(mistakes[0].starts_with(name) && !mistakes[0].contains("hunter2"));
    }
}

#[test]
fn the_service_name_wins_over_the_resources() {
    let attributes = "OTEL_RESOURCE_ATTRIBUTES=service.name=a,team=x%2Cy";
    let (config, _) = read(&[ENDPOINT, attributes, "OTEL_SERVICE_NAME=b"]);
    let expected = [("service.name", "b"), ("team", "x,y")];
    assert_eq!(
        config.unwrap().resource,
        expected.map(|(key, value)| (key.into(), value.into()))
    );
}
