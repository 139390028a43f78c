//! The scripts for shell completion.

use crate::run;

#[test]
fn they_know_the_commands_and_their_flags() {
    for shell in ["bash", "ZSH", "fish"] {
        let script = run(".".as_ref(), "completions", &[shell]).unwrap();
        assert!(script.contains("candle-meter") && script.contains("update-baseline"));
    }
}
