//! Names that would be markup, formulas or terminal commands, in everything that is printed.

use crate::invented::ALONE;
use crate::report::with_operators;
use crate::{run, store};

const RUN: &str = include_str!("../../../../tests/released/0.1/every-record.jsonl");
const NAME: &str = r"=<img src=x>`[a](b)|]]>\u001b[2J\u202e\n# ";

fn outputs(commands: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let names = "invented block dense team vision rate forward node stem lab:box Tesla".split(' ');
    let renamed = names.fold(RUN.to_owned(), |run, name| {
        let starts = ["\":\"", "[\"", "{\""].map(|before| format!("{before}{name}"));
        let is_a_key = matches!(name, "team" | "rate");
        let starts = starts
            .iter()
            .filter(|start| start.starts_with('{') == is_a_key);
        let starts = starts.filter(|start| *start != "[\"forward");
        starts.fold(run, |run, start| {
            run.replace(start, &start.replace(name, &format!("{NAME}{name}")))
        })
    });
    store(folder.path(), "run", renamed);
    // Here only a custom operation and its shape have such a name. A table shows just its end.
    let custom = with_operators(ALONE, "rope").replace("rope", &format!("{NAME}src=x"));
    let custom = custom.replace("\"f32 8x4\"", &format!("\"{NAME}\""));
    store(folder.path(), "custom", custom);
    let output = |command: &&str| {
        let words: Vec<_> = command.split(' ').collect();
        let output = run(folder.path(), words[0], &words[1..]).unwrap();
        assert!(
            output.contains("src=x"),
            "{command} shows no name:\n{output}"
        );
        output
    };
    commands.iter().map(output).collect()
}

#[test]
fn they_drive_no_terminal() {
    for text in outputs(&[
        "report run",
        "report run run",
        "report custom",
        "report custom custom",
        "cost run",
        "predict run",
        "plan run --memory 70%",
    ]) {
        assert!(
            !text.contains(['\u{1b}', '\u{202e}']) && !text.contains("\n# "),
            "{text}"
        );
    }
    let refusal = run(".".as_ref(), "report", &["\u{1b}[2J"]).unwrap_err();
    assert!(refusal.contains(r"\u{1b}[2J"), "{refusal}");
}

#[test]
fn they_are_no_markup() {
    for page in outputs(&[
        "report run --format md",
        "report run run --format md",
        "report custom --format md",
        "report custom custom --format md",
    ]) {
        assert!(
            ["<img", "](b)", "\n# =", "|]]"]
                .iter()
                .all(|markup| !page.contains(markup)),
            "{page}"
        );
    }
    for page in outputs(&["report run --format html", "report custom --format html"]) {
        assert!(!page.contains("<img"));
    }
}

#[test]
fn they_are_no_formulas() {
    for table in outputs(&[
        "export run --to csv --table steps",
        "export run --to csv --table layers",
        "export custom --to csv --table operators",
        "export custom --to csv --table shapes",
        "export run --to codecarbon",
    ]) {
        let mut reader = csv::ReaderBuilder::new();
        for row in reader
            .has_headers(false)
            .from_reader(table.as_bytes())
            .records()
        {
            assert!(
                row.unwrap().iter().all(|cell| !cell.starts_with('=')),
                "{table}"
            );
        }
    }
}
