//! Checks that each Rust snippet of the README and the manual is in this crate's sources, and is
//! therefore compiled.

use std::fs;
use std::path::{Path, PathBuf};

/// The files with this extension in `folder` and below it.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

/// Trims each line, and leaves out the blank ones.
fn normalize<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<String> {
    let lines = lines.map(str::trim).filter(|line| !line.is_empty());
    lines.map(String::from).collect()
}

/// Each Rust block of a Markdown page, with the number of the line that opens it.
fn snippets(page: &str) -> Vec<(usize, Vec<String>)> {
    let mut lines = page.lines().map(str::trim).zip(1..);
    let opens_rust = |line: &str| line.starts_with("```rust") || line == "```rs";
    let mut found = Vec::new();
    while let Some((_, number)) = lines.find(|(line, _)| opens_rust(line)) {
        let rest = lines.by_ref().map(|(line, _)| line);
        found.push((number, normalize(rest.take_while(|line| *line != "```"))));
    }
    found
}

#[test]
fn every_rust_snippet_of_the_manual_is_compiled() {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let root = here.ancestors().nth(2).unwrap();
    let sources: Vec<_> = files(&here.join("src"), "rs")
        .iter()
        .map(|path| normalize(fs::read_to_string(path).unwrap().lines()))
        .collect();
    let mut pages = files(&root.join("docs"), "md");
    pages.push(root.join("README.md"));

    let (mut checked, mut missing) = (0, Vec::new());
    for page in pages {
        for (line, snippet) in snippets(&fs::read_to_string(&page).unwrap()) {
            let contains_it =
                |source: &Vec<String>| source.windows(snippet.len()).any(|run| run == snippet);
            if snippet.is_empty() || !sources.iter().any(contains_it) {
                missing.push(format!("{}:{line}", page.display()));
            }
            checked += 1;
        }
    }

    assert!(checked > 0, "no Rust snippet was found in the manual");
    assert!(
        missing.is_empty(),
        "these snippets are in no file of examples/manual/src, so copy each one there:\n{}",
        missing.join("\n")
    );
}
