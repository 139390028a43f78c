//! `predict`.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::invented::ALONE;
use crate::run;

const BERT: &str = r#"{"model_type": "bert", "hidden_size": 768, "num_attention_heads": 12,
    "num_hidden_layers": 12, "vocab_size": 30522, "max_position_embeddings": 512}"#;
const OPERATORS: &str =
    "gpu,op,dtype,b,m,k,n\nT4,linear,f32,1,4096,1024,2048\nA100,gelu,f32,1,8192,0,1024\n";
const STEPS: &str =
    "case,gpu,family,framework,dtype,timed,optimizer,batch,seq,layers,hidden,heads,ffn,vocab";

struct Folder(TempDir);

impl Folder {
    fn new(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files.iter().chain(&[("config.json", BERT)]) {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self(folder)
    }

    fn predict(&self, arguments: &str) -> Result<String, String> {
        run(
            self.0.path(),
            "predict",
            &arguments.split(' ').collect::<Vec<_>>(),
        )
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.predict(&format!("{arguments} --format json")).unwrap()).unwrap()
    }

    fn table(&self, arguments: &str) -> Vec<f64> {
        let rows = self.json(arguments);
        rows.as_array()
            .unwrap()
            .iter()
            .map(|row| row["predicted_ms"].as_f64().unwrap())
            .collect()
    }
}

fn value(estimate: &Value) -> f64 {
    estimate["value"].as_f64().unwrap()
}

#[track_caller]
fn assert_near(figure: f64, expected: f64, tolerance: f64) {
    assert!(
        (figure / expected - 1.0).abs() <= tolerance,
        "{figure} is not {expected}"
    );
}

#[test]
fn a_model_gets_its_layers_epoch_run_and_memory() {
    let folder = Folder::new(&[]);
    let question = "--model . --gpu V100 --batch 64 --seq 128 --samples 1000 --epochs 3";
    let pytorch = folder.json(&format!("{question} --framework pytorch"));
    let layers = pytorch["layers"].as_array().unwrap();
    let step_ms = value(&pytorch["step_ms"]);
    assert_near(
        layers.iter().map(|layer| value(&layer["total_ms"])).sum(),
        step_ms,
        1e-9,
    );
    assert_near(value(&pytorch["epoch_s"]), 16.0 * step_ms / 1e3, 1e-9);
    assert_near(value(&pytorch["run_s"]), 48.0 * step_ms / 1e3, 1e-9);
    // Six FLOPs for each weight and token, at no more than the card's peak and no less than half.
    let at_peak_ms = 6.0 * 109.5e6 * 8192.0 / 14.13e9;
    assert!((1.0..2.0).contains(&(step_ms / at_peak_ms)), "{step_ms}");
    assert_eq!(pytorch["memory"]["optimizer_bytes"], 8 * 109_514_298);

    let candle = folder.json(question);
    assert!(value(&candle["step_ms"]) > step_ms);
    assert_eq!(
        [&pytorch["memory"]["fits"], &candle["memory"]["fits"]],
        [true, false]
    );
    let text = folder.predict(question).unwrap().replace("\n  ", " ");
    assert!(
        text.contains("DOES NOT FIT") && text.contains("from their launch shapes"),
        "{text}"
    );
    assert!(
        folder
            .predict(&question.replace("V100", "H100"))
            .unwrap()
            .contains("Extrapolation: H100-SXM is newer")
    );
}

#[test]
fn a_processor_is_timed_once_and_that_can_be_kept() {
    let folder = Folder::new(&[]);
    let question = "--model config.json --gpu cpu --batch 1 --seq 8";
    let first = folder.json(&format!("{question} --save kept.json"));
    assert!(
        first["basis"][0]
            .as_str()
            .unwrap()
            .contains("timings of candle's operators on it")
    );
    let again = folder.json(&format!("{question} --predictor kept.json"));
    assert_near(value(&again["step_ms"]), value(&first["step_ms"]), 1e-6);
}

#[test]
fn a_card_that_no_table_has_goes_by_its_driver_and_never_by_another_card() {
    let folder = Folder::new(&[]);
    let store = |run: &str, card: &str, specs: &str| {
        let header = format!(r#""device":"cuda:0","device_name":"{card}"{specs}"#);
        let lines = ALONE.lines().replace(r#""device":"cuda:0""#, &header);
        crate::store(folder.0.path(), run, lines);
    };
    let specs = r#","device_specs":{"capability":[8,9],"sms":58,"clock_khz":2000000,
        "memory_clock_khz":9000000,"bus_bits":192,"l2_bytes":50331648,"memory_bytes":12884901888}"#
        .replace("\n", "");
    store("laptop", "GeForce RTX 4080 Laptop GPU", &specs);
    store("larger", "NVIDIA GeForce RTX 3080", &specs);
    store("smaller", "NVIDIA GeForce RTX 3090", &specs);
    store("undescribed", "GeForce RTX 4080 Laptop GPU", "");

    folder.json("laptop --save saved.json");
    for source in [
        "laptop",
        "larger",
        "smaller --gpu 3090",
        "--predictor saved.json --dtype f32",
    ] {
        let answer = folder.json(source);
        assert_eq!(answer["memory"]["available_bytes"], 11_776_u64 << 20);
    }
    let undescribed = folder.json("undescribed --batch 16");
    assert!(undescribed["memory"]["available_bytes"].is_null());
    let named = folder.json("larger --gpu RTX-3080-10GB");
    assert_eq!(named["memory"]["available_bytes"], 9088_u64 << 20);
    assert!(
        undescribed["extrapolations"]
            .to_string()
            .contains("are unknown")
    );
}

#[test]
fn a_card_has_only_the_memory_that_its_driver_shows() {
    for (card, mib) in [("L40S", 46_068_u64), ("T4", 15_360), ("RTX-3090", 24_576)] {
        let answer = Folder::new(&[]).json(&format!(
            "--model config.json --batch 1 --seq 8 --gpu {card}"
        ));
        assert_eq!(answer["memory"]["available_bytes"], (mib - 640 - 512) << 20);
    }
}

/// See `index_add` in candle-kernels' `indexing.cu`, and `conv_transpose2d` in its `conv.cu`.
#[test]
fn candles_serial_kernels_are_not_priced_as_efficient_ones() {
    let rows = "gpu,framework,op,dtype,b,m,k,n
        A100,candle,gather,f32,1,8192,0,768
        A100,candle,index_add,f32,1,8192,0,768
        A100,candle,conv,f16,1,100352,1152,128
        A100,candle,conv_transposed,f16,1,100352,1152,128";
    let times = Folder::new(&[("rows.csv", rows)]).table("--table rows.csv");
    assert!(
        times[1] > 10.0 * times[0] && times[3] > 3.0 * times[2],
        "{times:?}"
    );
}

#[test]
fn a_run_answers_for_another_batch_and_so_does_its_saved_predictor() {
    let folder = Folder::new(&[(
        "saved.json",
        include_str!("../../../../tests/released/0.1/predictor.json"),
    )]);
    let lines = ALONE.lines().replace(
        r#""device":"cuda:0""#,
        r#""device":"cuda:0","device_name":"Tesla T4""#,
    );
    crate::store(folder.0.path(), "run", lines);
    for source in [
        "run",
        "--predictor saved.json",
        "run run --predictor saved.json",
    ] {
        let same = folder.json(&format!("{source} --steps 100"));
        assert_near(value(&same["step_ms"]), 1000.0, 1e-6);
        assert!(
            same["basis"][0]
                .as_str()
                .unwrap()
                .starts_with("4 detailed steps in one run")
        );
        assert_near(value(&same["energy_j"]), 100.0 * 210.0, 1e-6);
        assert_eq!(
            (&same["device"], &same["batch"], &same["extrapolations"]),
            (&"T4".into(), &8.into(), &Value::Array(vec![]))
        );
        let next = folder.json(&format!("{source} --batch 9"));
        assert!((1000.0..1125.0).contains(&value(&next["step_ms"])));
        let larger = folder.json(&format!("{source} --batch 16"));
        assert!((1200.0..2000.0).contains(&value(&larger["step_ms"])));
        assert!(
            larger["extrapolations"][0]
                .as_str()
                .unwrap()
                .contains("2.0 times beyond")
        );
        assert!(value(&folder.json(&format!("{source} --gpu H100"))["step_ms"]) <= 1000.0);
    }
}

#[test]
fn a_file_of_the_first_format_keeps_its_gpus_and_timings() {
    let folder = Folder::new(&[
        (
            "saved.json",
            include_str!("../../../../tests/released/0.1/predictor.json"),
        ),
        ("operator.csv", "gpu,op,m,k,n\nHome,linear,512,512,512"),
        (
            "step.csv",
            "gpu,family,batch,seq,layers,hidden,heads,vocab\nL4,bert,8,128,2,128,2,1000",
        ),
    ]);
    for (table, ms) in [("operator", 7.0), ("step", 40.0)] {
        assert_near(
            folder.table(&format!("--predictor saved.json --table {table}.csv"))[0],
            ms,
            1e-4,
        );
    }
}

#[test]
fn a_table_gets_three_columns_in_whatever_form_it_was_saved() {
    let untidy = "\u{feff}My cases\r\n\r\nGPU;Op;DType;b;m;k;n;\r\ntesla t4;Linear;FP32;1;4.096;1024;2048,0\r\n;;;\r\nNVIDIA A100-SXM4-40GB;GELU;float32;1;8192;;1024\r\n";
    let folder = Folder::new(&[("clean.csv", OPERATORS), ("untidy.csv", untidy)]);
    assert_eq!(
        folder.table("--table clean.csv"),
        folder.table("--table untidy.csv")
    );
    let table = folder.predict("--table clean.csv").unwrap();
    for (line, given) in table.lines().zip(OPERATORS.lines()).skip(1) {
        let added: Vec<_> = line
            .strip_prefix(given)
            .unwrap()
            .split(',')
            .skip(1)
            .map(|ms| ms.parse::<f64>().unwrap())
            .collect();
        assert!(
            matches!(*added, [ms, low, high] if low < ms && ms < high),
            "{line}"
        );
    }
    assert!(table.starts_with("gpu,op,dtype,b,m,k,n,predicted_ms,low_ms,high_ms\n"));
    fs::write(folder.0.path().join("again.csv"), &table).unwrap();
    assert_eq!(folder.predict("--table again.csv").unwrap(), table);
}

#[test]
fn timings_of_either_layout_are_learnt_and_a_rows_name_is_no_input() {
    let bert = "L4,bert,pytorch-eager,f32,fwd+bwd,none,8,128,12,768,12,3072,30522";
    let gpt = "L4,gpt,pytorch-eager,f32,fwd,none,4,512,6,1024,16,4096,50257";
    let folder = Folder::new(&[(
        "cases.csv",
        &format!("{STEPS}\n=one,{bert}\ntwo,{bert}\nthree,{gpt}\n"),
    )]);
    let before = folder.table("--table cases.csv");
    assert_eq!(before[0], before[1]);
    assert!(
        folder
            .predict("--table cases.csv")
            .unwrap()
            .contains("\n'=one,")
    );

    let write = |name, text: String| fs::write(folder.0.path().join(name), text).unwrap();
    write(
        "steps.csv",
        format!(
            "{STEPS},ms,suspect\none,{gpt},{},0\ntwo,{gpt},1e6,1\n",
            3.0 * before[2]
        ),
    );
    assert_near(
        folder.table("--table cases.csv --timings steps.csv")[0],
        3.0 * before[0],
        0.001,
    );

    let rows = (1..=20).map(|size| format!("L4,linear,{},1024,1024,{}\n", 512 * size, 7 * size));
    write(
        "operators.csv",
        format!("gpu,op,m,k,n,ms\n{}", rows.collect::<String>()),
    );
    write("one.csv", "gpu,op,m,k,n\nL4,linear,3328,1024,1024\n".into());
    assert_eq!(
        folder.predict("--timings operators.csv --timings steps.csv --save both.json"),
        Ok(String::new())
    );
    assert_near(
        folder.table("--table one.csv --predictor both.json")[0],
        7.0 * 6.5,
        0.03,
    );
}

#[test]
fn a_user_can_add_a_gpu() {
    let sheet = "gpu,sms,fp32_tflops,bw_gbs,l2_mb,tdp_w,mem_gb\nHome 1,80,10,500,6,200,8\nHome 2,80,20,1000,6,200,8\n";
    let folder = Folder::new(&[("gpus.csv", sheet)]);
    let [slow, fast] = ["home-1", "home-2"].map(|gpu| {
        value(
            &folder.json(&format!(
                "--gpus gpus.csv --gpu {gpu} --model . --batch 256 --seq 512"
            ))["step_ms"],
        )
    });
    assert_near(slow, 2.0 * fast, 0.02);
}

#[test]
fn what_cannot_be_predicted_is_refused_by_name() {
    let newer = r#"{"format": "candle-meter predictor", "format_version": 2, "content": 1}"#;
    let folder = Folder::new(&[
        ("newer.json", newer),
        ("cases.csv", OPERATORS),
        ("zero.csv", &OPERATORS.replace("4096", "0")),
        ("marks.csv", &OPERATORS.replace("4096", "4.000")),
        ("kind.csv", &OPERATORS.replace("gelu", "gleu")),
    ]);
    let model = "--model . --batch 8 --seq 8";
    for (arguments, cause) in [
        (
            &*format!("{model} --gpu A101"),
            r#""A101" is not a known GPU. The nearest are A10"#,
        ),
        (
            &format!("{model} --gpu T4 --dtype fp8"),
            r#""fp8" is not a known dtype"#,
        ),
        (&format!("{model} --gpu T4 --dtype bf16"), "T4 has no bf16"),
        (
            &format!("{model} --gpu cpu --framework pytorch"),
            "only candle can be timed",
        ),
        (
            &format!("{model} --gpu T4 --save cases.csv"),
            "cases.csv is not a saved predictor",
        ),
        ("--model . --gpu T4 --batch 8", "needs --seq"),
        ("--model . --gpu T4 --batch 0 --seq 8", "the batch is 0"),
        ("--gpu T4", "nothing to predict"),
        ("--batch 8 --save new.json", "nothing to predict"),
        (
            "--predictor newer.json --save cases.csv",
            "would lose what it holds",
        ),
        ("--model . --save new.json -o new.json", "would be lost"),
        ("--predictor newer.json", "format version 2"),
        (
            "--table zero.csv",
            "zero.csv: line 2: linear cannot have a size of 0",
        ),
        ("--table marks.csv", "thousands or decimals"),
        (
            "--table kind.csv",
            "line 3: \"gleu\" is not a known operator. The nearest are gelu",
        ),
        ("--table config.json", "no header"),
        ("--table cases.csv --timings cases.csv", "no measured times"),
        ("--table cases.csv -o cases.csv", "would be lost"),
    ] {
        let message = folder.predict(arguments).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(
        fs::read_to_string(folder.0.path().join("cases.csv")).unwrap(),
        OPERATORS
    );
}

#[test]
fn what_24_programs_save_at_once_is_all_kept_and_kept_once() {
    let timing = |size: usize| format!("gpu,op,m,k,n,ms\nL4,linear,{size},64,64,1\n");
    let folder = Folder::new(&[("first.csv", &timing(64))]);
    folder
        .predict("--timings first.csv --save all.json")
        .unwrap();
    std::thread::scope(|scope| {
        for index in 1..=24 {
            let (folder, path) = (&folder, folder.0.path());
            let lines = ALONE.lines().replace("id-0", &format!("id-{index}"));
            crate::store(path, &format!("run-{index}"), lines);
            fs::write(path.join(format!("{index}.csv")), timing(index)).unwrap();
            let sheet =
                format!("gpu,sms,fp32_tflops,bw_gbs,l2_mb,tdp_w\nHome {index},80,10,500,6,200");
            fs::write(path.join(format!("gpu-{index}.csv")), sheet).unwrap();
            let lessons = format!("run-{index} --timings {index}.csv --gpus gpu-{index}.csv");
            scope.spawn(move || {
                folder
                    .predict(&format!("{lessons} --save all.json"))
                    .unwrap()
            });
        }
    });
    let saved = fs::read_to_string(folder.0.path().join("all.json")).unwrap();
    let saved = &saved.parse::<Value>().unwrap()["content"];
    let lists = [
        &saved["gpus"],
        &saved["measured"][0]["timings"],
        &saved["profiles"],
        &saved["profiles"][0]["runs"],
    ];
    assert_eq!(
        lists.map(|list| list.as_array().unwrap().len()),
        [24, 25, 1, 24]
    );
    assert_eq!(saved["profiles"][0]["steps_seen"], 24 * 4);
}
