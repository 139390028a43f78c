//! Finds credentials in text, by their names or their form, and hides them before the text is shown
//! or stored.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};

use crate::sort;

const HIDDEN: &str = "***";
/// A shorter secret is hidden only as a whole word, as it could be part of any other.
const MIN_DISTINCT_BYTES: usize = 6;
/// A fragment of this length is hidden too, as when a server echoes the start of a token.
const FRAGMENT_BYTES: usize = 12;

/// A name that contains one of these, ignoring separators, holds a credential.
#[rustfmt::skip]
const CREDENTIAL_NAMES: [&str; 19] = [
    "accesskey", "accesstoken", "accountkey", "apikey", "apitoken", "authorization", "authtoken", "cookie",
    "credential", "githubtoken", "hftoken", "hubtoken", "licensekey", "passphrase", "passwd", "password",
    "privatekey", "secret", "webhook",
];
/// A name with one of these endings may hold a credential, or a model setting such as
/// `--pool-token`.
#[rustfmt::skip]
const AMBIGUOUS_ENDINGS: [&str; 13] = [
    "auth", "dsn", "headers", "jwt", "key", "keys", "pass", "pat", "pw", "sas", "sig", "signature", "token",
];
/// A name with one of these endings holds a credential's location, or something unrelated.
#[rustfmt::skip]
const HARMLESS_ENDINGS: [&str; 8] = ["dir", "env", "file", "name", "path", "tokenizer", "tokens", "var"];

/// How sure it is that a value is a credential. Both are hidden.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    Likely,
    Sure,
}

/// Patterns that capture a name and its value. A shell value is quoted, or ends at a space or an
/// operator.
static NAMED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let value = r#"((?:"[^"]*"|'[^']*'|\\.|[^\s"'`;&|])+)"#;
    compiled(&[
        &format!(r"(\w[\w.-]*)={value}"),
        &format!(r"(?:^|[\s'`\x22])--?(\w[\w.-]*)(?:[ \t]|\\\r?\n)+{value}"),
        r#"["'](\w[\w.-]*)["']\s*:\s*["']([^"'\s]+)["']"#,
        r#"(?m)(\w[\w.-]*): +((?:Bearer |Basic |Token )?[^\s"'`]+)(?:["'`]|\s*$)"#,
    ])
});
/// Patterns that capture a credential by its form alone.
static UNNAMED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    compiled(&[
        r"://([^\s/?#]+|[^\s/?#:]+:\d*[^\d\s/][^\s@]*)@",
        r"(?:Bearer|Basic)(?: |%20)([\w.~+/=%-]{8,})",
        r#"(?:^|\s)(?:-u|--user)[ =]["']?[^\s:]+:([^\s"']+)"#,
        r"\b((?:hf_|gh[opsu]_|github_pat_|glpat-|glc_|glsa_|sk-|xox[bp]-|AKIA|AIza)[\w-]{16,})",
        r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    ])
});

/// `\w`, `\s`, `\d` and `\b` match only ASCII. Every group ends at an ASCII character or at the end
/// of the text, so its byte range can slice a `str`.
fn compiled(patterns: &[&str]) -> Vec<Regex> {
    let compile = |pattern: &&str| RegexBuilder::new(pattern).unicode(false).build();
    patterns.iter().flat_map(compile).collect()
}

/// Credentials that are known, and so can be hidden even where nothing marks them.
#[derive(Clone, Default)]
pub struct Secrets(HashMap<String, Certainty>);

impl Secrets {
    /// The credentials in this process's environment variables and arguments.
    pub fn of_this_process() -> Self {
        let mut secrets = Self::default();
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            // The name of a file with a key in it is no secret, and errors need it.
            if let Some(certainty) =
                certainty(&name, &value).filter(|_| !Path::new(&*value).exists())
            {
                secrets.add(&value, certainty);
            }
            secrets.add_from_text(&value);
        }
        let arguments: Vec<_> = std::env::args_os()
            .map(|word| word.to_string_lossy().into_owned())
            .collect();
        secrets.add_from_command(&arguments);
        secrets
    }

    /// Adds the credentials that can be recognised in `text`.
    pub fn add_from_text(&mut self, text: &str) {
        for (range, certainty) in find_credentials(text) {
            let value = unquoted(&text[range]);
            let password = value.split_once(':').map(|(_, password)| password);
            let secrets = [value].into_iter().chain(password);
            for secret in secrets.filter(|secret| !is_reference(secret)) {
                self.add(secret, certainty);
            }
        }
    }

    /// Adds the credentials in a program's arguments, where a value may contain spaces.
    pub fn add_from_command(&mut self, words: &[String]) {
        self.add_from_text(&words.join(" "));
        let joined = words.iter().filter_map(|word| word.split_once('='));
        let separate = (words.windows(2))
            .filter(|pair| pair[0].starts_with('-') && !pair[1].starts_with('-'))
            .map(|pair| (&*pair[0], &*pair[1]));
        let joined = joined.filter(|(name, _)| name.starts_with('-'));
        for (name, value) in joined.chain(separate) {
            if let Some(certainty) = certainty(name, value).filter(|_| !name.contains('=')) {
                self.add(value, certainty);
            }
        }
    }

    /// Adds a credential that was sent to a server, which may repeat any part of it.
    pub fn add_sent(&mut self, secret: &str) {
        let fragments = (0..secret.len()).filter_map(|at| secret.get(at..at + FRAGMENT_BYTES));
        for part in fragments.chain([secret]).filter(|part| !is_boolean(part)) {
            self.add(part, Certainty::Sure);
        }
    }

    fn add(&mut self, secret: &str, certainty: Certainty) {
        let known = self.0.entry(secret.to_owned()).or_insert(certainty);
        *known = certainty.max(*known);
    }

    /// A short hash of the hidden values in `text` that may be ordinary settings. It tells two such
    /// texts apart, and is too short to reveal a value.
    pub fn digest_of_uncertain(&self, text: &str) -> u16 {
        let mut found = Vec::new();
        for (secret, &certainty) in &self.0 {
            if certainty == Certainty::Likely {
                found.extend(text.match_indices(secret));
            }
        }
        sort::by(&mut found, Ord::cmp);
        let bytes = found
            .iter()
            .flat_map(|(_, secret)| secret.bytes().chain([0]));
        // FNV-1a, which is the same in every release.
        let hash = bytes.fold(0x811c_9dc5_u32, |hash, byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        });
        (hash ^ (hash >> 16)) as u16
    }

    /// Returns `text` with `***` in place of each credential that is known or can be recognised in
    /// it.
    pub fn hide(&self, text: &str) -> String {
        let mut ranges: Vec<_> = find_credentials(text)
            .into_iter()
            .map(|(range, _)| range)
            .collect();
        for secret in self.0.keys().filter(|secret| !secret.is_empty()) {
            let is_inside_a_word = |range: &Range<usize>| {
                text[..range.start].ends_with(char::is_alphanumeric)
                    || text[range.end..].starts_with(char::is_alphanumeric)
            };
            let found = (text.match_indices(secret)).map(|(at, _)| at..at + secret.len());
            ranges.extend(
                found.filter(|range| range.len() >= MIN_DISTINCT_BYTES || !is_inside_a_word(range)),
            );
        }
        sort::by(&mut ranges, |a, b| a.start.cmp(&b.start));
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

/// Whether this value of a variable, flag or parameter of this name may be a credential.
pub fn is_secret(name: &str, value: &str) -> bool {
    certainty(name, value).is_some()
}

fn certainty(name: &str, value: &str) -> Option<Certainty> {
    /// A word, a number or a special token.
    static PLAIN: LazyLock<Vec<Regex>> =
        LazyLock::new(|| compiled(&[r"^(?:[A-Za-z_-]{1,16}|[\d.e-]{1,8}[kKmM]?|[<\[].*[>\]])$"]));
    let (value, lower) = (unquoted(value), name.to_lowercase());
    let compact: String = lower.chars().filter(char::is_ascii_alphabetic).collect();
    let has_ending = |endings: &[&str]| endings.iter().any(|ending| compact.ends_with(ending));
    if is_reference(value) || is_boolean(value) || has_ending(&HARMLESS_ENDINGS) {
        return None;
    }
    if CREDENTIAL_NAMES.iter().any(|part| compact.contains(part)) || lower.ends_with("_pwd") {
        return Some(Certainty::Sure);
    }
    let is_token_name = compact == "token" || name.ends_with("_TOKEN");
    let is_plain = PLAIN
        .iter()
        .any(|pattern| pattern.is_match(value.as_bytes()));
    (has_ending(&AMBIGUOUS_ENDINGS) && (is_token_name || !is_plain)).then_some(Certainty::Likely)
}

/// Whether this is a shell variable, a sweep placeholder or another flag, and not a value.
fn is_reference(value: &str) -> bool {
    static REFERENCE: LazyLock<Vec<Regex>> =
        LazyLock::new(|| compiled(&[r"^(?:$|--|\$[A-Z_][A-Z_0-9]*$|\$?\{[\w-]+\}$)"]));
    REFERENCE
        .iter()
        .any(|pattern| pattern.is_match(value.as_bytes()))
}

fn is_boolean(value: &str) -> bool {
    let words = ["0", "1", "true", "false", "yes", "no", "on", "off", "none"];
    words.iter().any(|word| value.eq_ignore_ascii_case(word))
}

fn unquoted(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}

/// The ranges of the credentials that can be recognised in `text`, by name or by form.
fn find_credentials(text: &str) -> Vec<(Range<usize>, Certainty)> {
    let mut ranges = Vec::new();
    for pattern in &*NAMED {
        let mut from = 0;
        while let Some(found) = pattern.captures_at(text.as_bytes(), from)
            && let (Some(name), Some(value)) = (found.get(1), found.get(2))
        {
            let certainty = certainty(&text[name.range()], &text[value.range()]);
            ranges.extend(certainty.map(|certainty| (value.range(), certainty)));
            // A harmless value may hold a secret one, as in `--env=TOKEN=..` or a URL's query.
            from = if certainty.is_some() {
                value.end()
            } else {
                name.end()
            };
        }
    }
    let unnamed = UNNAMED
        .iter()
        .flat_map(|pattern| pattern.captures_iter(text.as_bytes()));
    ranges.extend(unnamed.filter_map(|found| Some((found.get(1)?.range(), Certainty::Sure))));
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
            "HF_TOKEN_2=§ WANDB_API_KEY_PROD=§ CACHE_TOKEN=§ train --secretKey § --pass § 'a;AccountKey=§'",
            "train --hf-token \\\n  § --header 'token: §'",
            r#"train --config '{"token": "§"}' hub.token=§"#,
        ] {
            let shown = Secrets::default().hide(&text.replace('§', "s3-cr+et="));
            assert_eq!(shown, text.replace('§', HIDDEN));
        }
        let hide = |text| Secrets::default().hide(text);
        assert_eq!(hide("DB_PASSWORD='a b' x"), "DB_PASSWORD=*** x");
        assert_eq!(
            hide("https://me:a/b@host http://host:80/a@b"),
            "https://***@host http://host:80/a@b"
        );
        assert_eq!(hide("x hf_abcdefghijklmnopqrstu"), "x ***");
    }

    #[test]
    fn a_value_may_have_any_characters_and_a_name_only_ascii() {
        let hide = |text| Secrets::default().hide(text);
        assert_eq!(hide("éDB_PASSWORD=\\é€\u{a0}ü x"), "éDB_PASSWORD=*** x");
        assert_eq!(hide("https://mé:é/ü@host"), "https://***@host");
    }

    #[test]
    fn a_models_settings_and_references_to_variables_stay() {
        let text = "TOKENIZERS_PARALLELISM=off PWD=/a HF_TOKEN=$HF_TOKEN train --max-tokens 512 \
                    --tokenizer bert --eos-token EOS --sort-key length --key-dim 64 --pass two \
                    --use-auth true --token {token} --no-auth --pool-token cls --sig 0.5 \
                    --max-token 32k --hf-tokenizer t5-3b --password-file a.txt err_token: too many series";
        assert_eq!(Secrets::default().hide(text), text);
    }

    #[test]
    fn a_known_credential_is_hidden_where_nothing_marks_it() {
        let mut secrets = Secrets::default();
        secrets.add_from_command(
            &["train", "--password", "two words", "A_TOKEN=abc"].map(String::from),
        );
        secrets.add_sent("0123456789abcdefghij");
        assert_eq!(
            secrets.hide("two words, abc, abcd and 0123456789abcd..."),
            "***, ***, abcd and ***..."
        );
    }
}
