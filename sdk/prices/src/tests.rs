//! Tests of machine names and of every format of price file.

use serde_json::{Value, json};

use candle_meter_input::Error;

use crate::*;

fn with(files: &[(&str, &str)]) -> Result<Prices, Error> {
    let folder = tempfile::tempdir().unwrap();
    let write = |(name, text): &(&str, &str)| {
        let path = folder.path().join(name);
        std::fs::write(&path, text).unwrap();
        path
    };
    Prices::with_files(&files.iter().map(write).collect::<Vec<_>>(), |_| {})
}

/// The hourly price of a machine, rounded to nine digits.
fn hourly(prices: &Prices, name: &str) -> Option<f64> {
    let usd = prices
        .quote(&prices.find(name, None, false).unwrap())
        .ok()?
        .usd_per_hour();
    format!("{usd:.8e}").parse().ok()
}

fn sku(description: &str, usage: &str, unit: &str, tiers: &[(f64, &str, u32)]) -> Value {
    let tier = |(start, units, nanos): &(f64, &str, u32)| json!({"startUsageAmount": start, "unitPrice": {"currencyCode": "USD", "units": units, "nanos": nanos}});
    let expression =
        json!({"usageUnit": unit, "tieredRates": tiers.iter().map(tier).collect::<Vec<_>>()});
    json!({
        "description": description, "category": {"usageType": usage}, "serviceRegions": ["us-central1", "europe-west4"],
        "pricingInfo": [{"effectiveTime": "2026-09-01T10:50:40.206Z", "pricingExpression": expression}],
    })
}

#[test]
fn a_machine_is_found_as_people_name_it() {
    let prices = Prices::default();
    for (names, usd) in [
        (
            "gcp:a2-highgpu-1g|a2-highgpu-1g|Google: A2-HighGPU-1g :us-central1-f|a2-highgpu-1g:us-central1",
            Some(3.673385),
        ),
        (
            "gcp:a2-highgpu-1g:spot|gcp:a2-highgpu-1g+1xA100:us-central1:preemptible",
            Some(1.92802),
        ),
        (
            "vertex:a2-highgpu-1g|vertex:a2-highgpu-1g+NVIDIA_TESLA_A100",
            Some(4.22439275),
        ),
        (
            "gcp:n1-standard-8+2xT4|n1-standard-8+2xnvidia-tesla-t4",
            Some(1.079998),
        ),
        ("azure:Standard_NC6s_v3|standard_nc6s_v3:EastUS", Some(3.06)),
        (
            "aws:g5.xlarge:spot|aws:g5.xlarge:eu-west-1|vertex:a2-ultragpu-1g|gcp:e2-standard-4",
            None,
        ),
    ] {
        names
            .split('|')
            .for_each(|name| assert_eq!(hourly(&prices, name), usd, "{name}"));
    }
    for name in [
        "",
        ":::::",
        "aws:a2-highgpu-1g",
        "a2-highgpu-1g+2xT4",
        "n1-standard-4+99999xT4",
    ] {
        assert!(prices.find(name, None, false).is_err(), "{name}");
    }
}

#[test]
fn a_quote_is_inferred_if_any_part_is() {
    let prices = Prices::default();
    let is_inferred = |name| {
        let shape = prices.find(name, None, false).unwrap();
        prices.quote(&shape).unwrap().origin().inferred
    };
    assert!(is_inferred("vertex:n1-standard-4+V100") && !is_inferred("vertex:n1-standard-4+T4"));
}

#[test]
fn a_list_gives_the_same_prices_however_it_was_saved() {
    let clean = "provider,machine,gpu,gpus,region,usd_per_hour,spot_usd_per_hour,as_of\nlab,box,A100,2,north,2.5,0.75,2026-07-30\nlab,free,T4,1,north,0,,\n";
    let rates = |text| {
        let prices = with(&[("prices.csv", text)]).unwrap();
        let items = prices.items().filter(|item| item.provider == "lab");
        let quotes = ["box", "box:spot"].map(|name| {
            let shape = prices.find(name, None, false).unwrap();
            let quote = prices.quote(&shape).unwrap();
            (shape.to_string(), quote.usd_per_hour(), quote.origin())
        });
        (items.count(), quotes)
    };
    let (count, [(_, on_demand, _), (_, spot, _)]) = rates(clean);
    assert_eq!((count, on_demand, spot), (2, 2.5, 0.75));
    for resaved in [
        "\u{feff}Our prices\r\n\r\nProvider;Machine;GPU;GPUs;Region;USD per hour;Spot USD per hour;As of\r\n;;;;;;;\r\nLab;BOX;a100;2;North;2,50 $;0,75;30.07.2026\r\n",
        "Date\tPrice\tSpot price\tCloud\tInstance type\tAccelerator\tCount\tRegion\n7/30/2026\t$2.50\tUSD 0.75\tlab\tbox\tNVIDIA A100 40GB\t2.0\tnorth\n",
    ] {
        assert_eq!(rates(resaved), rates(clean));
    }
}

#[test]
fn a_list_that_is_unclear_is_refused_with_its_cause() {
    for (text, cause) in [
        (
            "machine,cost\nbox,1",
            "no header with the columns machine and usd_per_hour",
        ),
        ("machine,price\nbox,€2", "line 2: its price is \"€2\""),
        ("machine,price\nbox,2,50", "more cells than the header"),
        ("machine,price,currency\nbox,600,JPY", "must be in USD"),
        ("machine,gpus,price\nbox,2,1", "names none"),
        ("machine,price\nbox,-1", "from 0 up"),
        (
            "machine,price\nbox,2\nBox,3",
            "line 3: an earlier line has another price",
        ),
        (
            "machine,price,date\nbox,2,03/04/2026",
            "the day or the month first",
        ),
        (
            "{\"skus\": [{\"a\": 1}]}",
            "not a list of Cloud Billing's SKUs",
        ),
    ] {
        let message = with(&[("prices.csv", text)]).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn skypilots_hosts_and_gpus_add_up_at_the_cheapest_zone() {
    let google = "InstanceType,vCPUs,AcceleratorName,AcceleratorCount,GpuInfo,Region,AvailabilityZone,Price,SpotPrice\n\
        n1-highmem-8,8.0,,,,asia-east1,asia-east1-a,0.5,0.1\na2-highgpu-1g,12.0,,,,asia-east1,asia-east1-a,0.75,0\n\
        ,,T4,2,{'Gpus': []},asia-east1,asia-east1-a,0.8,0.4\n,,T4,2,{'Gpus': []},asia-east1,asia-east1-b,0.8,0.3\n\
        ,,A100,1,{},asia-east1,asia-east1-a,3,1\n,,tpu-v6e-256,1,tpu-v6e-256,asia-east1,asia-east1-a,700,700\n";
    let lambda = "InstanceType,AcceleratorName,AcceleratorCount,Price,Region,GpuInfo,SpotPrice\ngpu_1x_a6000,A6000,1.0,0.8,us-east-1,\"{'a': 1, 'b': 2}\",\n";
    let prices = with(&[("vms.csv", google), ("lambda_vms.csv", lambda)]).unwrap();
    for (name, usd) in [
        ("gcp:n1-highmem-8+2xT4:asia-east1", Some(1.3)),
        ("gcp:n1-highmem-8+2xT4:asia-east1:spot", Some(0.4)),
        ("a2-highgpu-1g:asia-east1", Some(3.75)),
        ("a2-highgpu-1g:asia-east1:spot", None),
        ("lambda:gpu_1x_a6000", Some(0.8)),
    ] {
        assert_eq!(hourly(&prices, name), usd, "{name}");
    }
}

#[test]
fn a_spreadsheets_number_for_a_day_is_that_day() {
    let prices = with(&[("prices.csv", "machine,price,date\nbox,2,46328")]).unwrap();
    let quote = prices.quote(&prices.find("box", None, false).unwrap());
    assert_eq!(quote.unwrap().origin().as_of.unwrap(), "2026-11-02");
}

#[test]
fn skus_come_in_pages_and_vertex_adds_its_fee_to_compute_engines_spot_price() {
    let page =
        |token: &str, skus: &[Value]| json!({"skus": skus, "nextPageToken": token}).to_string();
    let flat =
        |description, usage, unit, nanos| sku(description, usage, unit, &[(0.0, "0", nanos)]);
    let first = page(
        "more",
        &[
            flat(
                "Spot Preemptible E2 Instance Core running in Americas",
                "Preemptible",
                "h",
                10_000_000,
            ),
            flat(
                "Spot Preemptible E2 Instance Ram running in Americas",
                "Preemptible",
                "GiBy.h",
                1_000_000,
            ),
            flat(
                "Spot Preemptible E2 Custom Instance Core running in Americas",
                "Preemptible",
                "h",
                9,
            ),
            flat(
                "Commitment v1: Nvidia Tesla T4 GPU in Americas for 1 Year",
                "Commit1Yr",
                "h",
                9,
            ),
        ],
    );
    let last = page(
        "",
        &[
            flat(
                "Vertex AI: Training/Pipelines Management fee on E2 Instance Core in Iowa",
                "OnDemand",
                "h",
                4_000_000,
            ),
            flat(
                "Vertex AI: Training/Pipelines Management fee on E2 Instance RAM in Iowa",
                "OnDemand",
                "GiBy.h",
                500_000,
            ),
            flat(
                "Vertex AI: Online/Batch Prediction Nvidia Tesla T4 GPU running in Iowa",
                "OnDemand",
                "h",
                9,
            ),
            sku(
                "Vertex AI: Training/Pipelines on NVIDIA H100 80GB in Iowa",
                "OnDemand",
                "h",
                &[(0.0, "10", 500_000_000)],
            ),
        ],
    );
    let without_fees = with(&[("first.json", &first)]).err().unwrap();
    assert!(without_fees.to_string().contains("last page is missing"));
    assert!(with(&[("last.json", &last), ("first.json", &first)]).is_ok());

    let pages = first + &last;
    let prices = with(&[("skus.json", &pages)]).unwrap();
    assert_eq!(
        hourly(&prices, "gcp:e2-standard-4:europe-west4:spot"),
        Some(0.056)
    );
    assert_eq!(hourly(&prices, "vertex:e2-standard-4:spot"), Some(0.08));
    assert_eq!(hourly(&prices, "vertex:a3-highgpu-1g"), Some(11.8598858));
    assert_eq!(
        hourly(&prices, "vertex:n1-standard-4+T4"),
        hourly(&Prices::default(), "vertex:n1-standard-4+T4")
    );
    assert!(with(&[("skus.json", &pages.replace("USD", "EUR"))]).is_err());
}

#[test]
fn a_machine_that_does_not_exist_is_refused_by_its_cause() {
    let prices = with(&[("own.csv", "machine,price\nbox,1")]).unwrap();
    for (name, cause) in [
        ("n1-standard-88", "not a known machine"),
        (
            "n1-standard-8+3xT4",
            "takes 1 or 2 or 4 of the T4, but not 3",
        ),
        ("n1-standard-64+1xV100", "takes 8 of the V100"),
        ("n1-standard-8+A100", "takes no A100"),
        ("e2-standard-4+T4", "takes no T4"),
        (
            "n1-standard-8+T44",
            r#""T44" is not a known GPU. The nearest are T4"#,
        ),
        (
            "gcp:n1-standard-8+T4:sopt",
            "not a known region. The nearest are spot",
        ),
        ("aws:g5.xlarge:us-eats-1", "not a known region"),
        ("own:box:sopt", "not a known region"),
    ] {
        let message = prices.find(name, None, false).unwrap_err().to_string();
        assert!(message.contains(cause), "{name}: {message}");
    }
    for (machine, gpu, gpus) in google_gpu_options() {
        prices
            .find(&format!("vertex:{machine}+{gpus}x{gpu}"), None, false)
            .unwrap();
    }
}

#[test]
fn units_and_separators_are_honoured_and_ambiguous_ones_are_refused() {
    let of = |text: &str| with(&[("own.csv", text)]).map(|prices| hourly(&prices, "box"));
    for (text, usd) in [
        ("machine,price,unit\nbox,1460,month", 2.0),
        ("machine,price,Per\nbox,48,USD/day", 2.0),
        (
            "machine,gpu,gpus,price,unit\nbox,T4,4,0.5,per GPU-hour",
            2.0,
        ),
        ("machine,usd_per_hour,unit\nbox,2,Hrs", 2.0),
        ("machine\tprice\nbox\t1,250\nother\t0.35", 1250.0),
        ("machine;price\nbox;1,250\nother;0,35", 1.25),
        ("machine;price\nbox;1.250,50", 1250.5),
        ("machine,price\nbox,\"$1,250.50\"", 1250.5),
    ] {
        assert_eq!(of(text).unwrap(), Some(usd), "{text}");
    }
    for (text, cause) in [
        ("machine\tprice\nbox\t1,250", "thousands or decimals"),
        (
            "machine;price\nbox;1.250\nother;0,35",
            "thousands or decimals",
        ),
        ("machine;price\nbox;1.250", "thousands or decimals"),
        (
            "machine\tprice\tids\nbox\t1,250\t0,1",
            "thousands or decimals",
        ),
        (
            "machine,price,Billing Cycle\nbox,730,monthly",
            "has no unit",
        ),
        (
            "machine,price,unit\nbox,730,\nother,730,month",
            "has no unit",
        ),
        (
            "Prices in USD per month\nmachine,price\nbox,730",
            "has no unit",
        ),
        ("machine,price,unit\nbox,1,EUR/h", "is unclear"),
        ("machine,price,unit\nbox,1,10 hours", "is unclear"),
        ("machine,usd_per_hour,unit\nbox,1,month", "is not an hour"),
    ] {
        let message = of(text).unwrap_err().to_string();
        assert!(
            message.contains("line ") && message.contains(cause),
            "{message}"
        );
    }
}
