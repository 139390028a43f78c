//! Keeps credentials out of what is shown or stored.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;

const HIDDEN: &str = "***";
/// A shorter secret is hidden only as a whole word, as it could be part of any other.
const LEAST_DISTINCT_BYTES: usize = 6;
/// So much of a token gives it away, as where a server repeats its start.
const FRAGMENT_BYTES: usize = 12;

/// The last words of names that hold a credential.
#[rustfmt::skip]
const ENDINGS: [&str; 20] = [
    "apikey", "auth", "authorization", "cookie", "credential", "credentials", "dsn", "headers", "jwt", "key",
    "keys", "passphrase", "passwd", "pat", "sas", "session", "sig", "signature", "token", "webhook",
];
/// Before `token` or `key`, these make a model's setting of it.
#[rustfmt::skip]
const HARMLESS: [&str; 24] = [
    "bos", "cache", "cls", "data", "end", "eos", "eot", "image", "input", "label", "mask", "metric", "output",
    "pad", "per", "placeholder", "prompt", "sep", "sort", "start", "stop", "target", "text", "unk",
];

/// The name and the value are groups. A shell's value is quoted, or ends at a space or an operator.
static NAMED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let value = r#"((?:"[^"]*"|'[^']*'|\\.|[^\s"'`;&|])+)"#;
    compiled(&[
        &format!(r"(\w[\w.-]*)={value}"),
        &format!(r"(?:^|[\s'`\x22])--?(\w[\w.-]*)[ \t]+{value}"),
        r#"["'](\w[\w.-]*)["']\s*:\s*["']([^"']+)"#,
        r#"(?i)(\w[\w.]*[-_][\w-]*|authorization|cookie|password): +([^\r\n"'`]+)"#,
    ])
});
/// What is a credential by its form, which is the group.
static UNNAMED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    compiled(&[
        r"://([^\s/?#]+)@",
        r"(?:Bearer|Basic)(?: |%20)([\w.~+/=%-]{8,})",
        r#"(?:^|\s)(?:-u|--user)[ =]["']?[^\s:]+:([^\s"']+)"#,
        r"\b((?:hf_|gh[opsu]_|github_pat_|glpat-|glc_|glsa_|sk-|xox[bp]-|AKIA|AIza)[\w-]{16,})",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    ])
});

fn compiled(patterns: &[&str]) -> Vec<Regex> {
    patterns.iter().flat_map(|text| Regex::new(text)).collect()
}

/// Credentials that are known, and so can be hidden even where nothing marks them.
#[derive(Clone, Default)]
pub struct Secrets(BTreeSet<String>);

impl Secrets {
    /// Those in this process's variables and arguments.
    pub fn of_this_process() -> Self {
        let mut secrets = Self::default();
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            // The name of a file with a key in it is no secret, and errors need it.
            if is_secret(&name, &value) && !Path::new(&*value).exists() {
                secrets.0.insert(value.to_string());
            }
            secrets.learn(&value);
        }
        let arguments = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        secrets.learn_command(&arguments.collect::<Vec<_>>());
        secrets
    }

    /// Adds those that `text` marks as such.
    pub fn learn(&mut self, text: &str) {
        let values = marked(text).into_iter().map(|range| unquoted(&text[range]));
        for value in values.filter(|value| !is_reference(value)) {
            let password = value.split_once(':').map(|(_, password)| password);
            (self.0).extend([value].into_iter().chain(password).map(String::from));
        }
    }

    /// The same for a program's arguments, in which a value may have spaces.
    pub fn learn_command(&mut self, words: &[String]) {
        self.learn(&words.join(" "));
        let joined = words.iter().filter_map(|word| word.split_once('='));
        let apart = (words.windows(2))
            .filter(|pair| pair[0].starts_with('-') && !pair[1].starts_with('-'))
            .map(|pair| (&*pair[0], &*pair[1]));
        let values = (joined
            .filter(|(name, _)| name.starts_with('-'))
            .chain(apart))
        .filter(|(name, value)| !name.contains('=') && is_secret(name, value));
        self.0.extend(values.map(|(_, value)| value.to_owned()));
    }

    /// Adds a credential that was sent to a server, which may repeat any part of it.
    pub fn add_sent(&mut self, secret: &str) {
        if !is_trivial(secret) {
            let fragments = (0..secret.len()).filter_map(|at| secret.get(at..at + FRAGMENT_BYTES));
            self.0.extend(fragments.chain([secret]).map(String::from));
        }
    }

    /// `text` with `***` for each credential that is known, or that it marks.
    pub fn hide(&self, text: &str) -> String {
        let mut ranges = marked(text);
        for secret in self.0.iter().filter(|secret| !secret.is_empty()) {
            let is_inside_a_word = |range: &Range<usize>| {
                text[..range.start].ends_with(char::is_alphanumeric)
                    || text[range.end..].starts_with(char::is_alphanumeric)
            };
            let found = (text.match_indices(secret)).map(|(at, _)| at..at + secret.len());
            ranges.extend(
                found.filter(|range| {
                    range.len() >= LEAST_DISTINCT_BYTES || !is_inside_a_word(range)
                }),
            );
        }
        ranges.sort_by_key(|range| range.start);
        let (mut shown, mut end) = (String::new(), None);
        for range in ranges {
            if end < Some(range.start) {
                shown += &text[end.unwrap_or(0)..range.start];
                shown += HIDDEN;
            }
            end = end.max(Some(range.end));
        }
        shown + &text[end.unwrap_or(0)..]
    }
}

/// Whether this value of a variable, flag or parameter of this name is a credential.
pub fn is_secret(name: &str, value: &str) -> bool {
    let (name, value) = (name.to_lowercase(), unquoted(value));
    let words: Vec<_> = (name.split(|letter: char| !letter.is_alphanumeric()))
        .filter(|word| !word.is_empty())
        .collect();
    let (before, last) = match words[..] {
        [.., before, last] => (before, last),
        [last] => ("", last),
        [] => return false,
    };
    let is_a_password = last.ends_with("password") || last.ends_with("secret");
    let is_a_credential = ENDINGS.contains(&last) && (last != "session" || before.is_empty())
        || (last.ends_with("token") && !last.starts_with("per"))
        || (matches!(last, "pass" | "pwd" | "pw") && !before.is_empty());
    !is_reference(value)
        && (is_a_password || (is_a_credential && !HARMLESS.contains(&before) && !is_trivial(value)))
}

/// A shell's variable, a sweep's placeholder, or another flag: not the value itself.
fn is_reference(value: &str) -> bool {
    static REFERENCE: LazyLock<Vec<Regex>> =
        LazyLock::new(|| compiled(&[r"^(?:$|--|\$[A-Z_][A-Z_0-9]*$|\$?\{[\w-]+\}$)"]));
    REFERENCE.iter().any(|pattern| pattern.is_match(value))
}

fn is_trivial(value: &str) -> bool {
    let words = ["true", "false", "yes", "no", "on", "off", "none"];
    words.contains(&&*value.to_lowercase())
        || (value.len() <= LEAST_DISTINCT_BYTES && value.bytes().all(|byte| byte.is_ascii_digit()))
}

fn unquoted(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}

/// Where `text` has a credential that its name or its form gives away.
fn marked(text: &str) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for pattern in &*NAMED {
        let mut from = 0;
        while let Some(found) = pattern.captures_at(text, from)
            && let (Some(name), Some(value)) = (found.get(1), found.get(2))
        {
            let is_hidden = is_secret(name.as_str(), value.as_str());
            ranges.extend(is_hidden.then(|| value.range()));
            // A harmless value may hold a secret one, as in `--env=TOKEN=..` or a URL's query.
            from = if is_hidden { value.end() } else { name.end() };
        }
    }
    let unnamed = UNNAMED
        .iter()
        .flat_map(|pattern| pattern.captures_iter(text));
    ranges.extend(unnamed.filter_map(|found| Some(found.get(1)?.range())));
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_in_variables_flags_headers_and_urls_are_hidden() {
        assert_eq!((NAMED.len(), UNNAMED.len()), (4, 5));
        for text in [
            "HF_TOKEN=§ ./train --steps 5",
            "export AWS_SECRET_ACCESS_KEY=§; env PGPASSWORD=§ train",
            "train --verbose --hf-token § --api_key=§ --password § --env=WANDB_API_KEY=§",
            "train --data https://§@host/set?a=1&X-Amz-Signature=§&accessToken=§",
            "curl -u me:§ -H 'X-Api-Key: §' -H \"Authorization: §\"",
            r#"train --config '{"token": "§"}' hub.token=§"#,
        ] {
            let shown = Secrets::default().hide(&text.replace('§', "s3-cr+et="));
            assert_eq!(shown, text.replace('§', HIDDEN));
        }
        let hide = |text| Secrets::default().hide(text);
        assert_eq!(hide("DB_PASSWORD='a b' x"), "DB_PASSWORD=*** x");
        assert_eq!(hide("x hf_abcdefghijklmnopqrstu"), "x ***");
    }

    #[test]
    fn a_models_settings_and_references_to_variables_stay() {
        let text = "TOKENIZERS_PARALLELISM=off PWD=/a HF_TOKEN=$HF_TOKEN train --max-tokens 512 \
                    --tokenizer bert --eos-token EOS --sort-key length --key-dim 64 --pass two \
                    --use-auth true --token {token} --no-auth --steps 5";
        assert_eq!(Secrets::default().hide(text), text);
    }

    #[test]
    fn a_known_credential_is_hidden_where_nothing_marks_it() {
        let mut secrets = Secrets::default();
        secrets
            .learn_command(&["train", "--password", "two words", "A_TOKEN=abc"].map(String::from));
        secrets.add_sent("0123456789abcdefghij");
        assert_eq!(
            secrets.hide("two words, abc, abcd and 0123456789abcd..."),
            "***, ***, abcd and ***..."
        );
    }
}
